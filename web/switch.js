// Kiln's entries in Settings. The server holds their values, for all its users, and the page's own follow them.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

let current = await read();
let isFollowing = false;
let lastChange = Promise.resolve();
let unanswered = 0;

export const isOn = () => Boolean(current?.on);
const idOf = (name) => `Kiln.Auto.${name}`;

async function read() {
  try {
    const answer = await api.fetchApi("/kiln/auto");
    return answer.ok ? await answer.json() : undefined;
  } catch {
    return undefined;
  }
}

export async function post(route, body) {
  const headers = { "Content-Type": "application/json" };
  const answer = await api.fetchApi(route, { method: "POST", headers, body: JSON.stringify(body) });
  const result = await answer.json();
  if (!answer.ok) throw new Error(result.error);
  return result;
}

function follow(fields) {
  current = { ...current, ...fields };
  // An answer to an earlier change must not undo what the user has typed since.
  if (unanswered) return;
  isFollowing = true;
  try {
    for (const name of ["on", "skip", ...Object.keys(current.options)]) {
      if (app.extensionManager.setting.get(idOf(name)) !== current[name]) {
        app.extensionManager.setting.set(idOf(name), current[name]);
      }
    }
  } finally {
    isFollowing = false;
  }
}

function change(name, value) {
  unanswered++;
  lastChange = lastChange.then(async () => {
    const fields = await post("/kiln/auto", { [name]: value }).catch((error) => {
      app.extensionManager.toast.add({ severity: "error", summary: "Kiln", detail: error.message });
    });
    unanswered--;
    follow(fields);
  });
}

const entry = (name, group, sortOrder, details) => ({
  id: idOf(name),
  category: ["Kiln", group, name],
  sortOrder,
  // It is also called when the page starts, with no earlier value.
  onChange: (value, earlier) => earlier === undefined || isFollowing || change(name, value),
  ...details,
});

const GROUP = "Every workflow";
const entries = (options) => [
  entry("on", GROUP, 100, {
    name: "Compile every diffusion model",
    type: "boolean",
    defaultValue: false,
    tooltip: "For all users of this server. Workflows stay as they are, and a Compile Model node in one wins.",
  }),
  ...Object.entries(options).map(([name, { choices, help, default: defaultValue }], place) =>
    entry(name, GROUP, 99 - place, { name, type: "combo", options: choices, defaultValue, tooltip: help }),
  ),
  entry("skip", GROUP, 1, {
    name: "Leave these models to ComfyUI",
    type: "text",
    defaultValue: "",
    tooltip: "Names of model files, or of kinds of model as Kiln's report gives them, separated by commas.",
  }),
];

if (current) {
  app.registerExtension({
    name: "Kiln.Switch",
    settings: entries(current.options),
    setup() {
      api.addEventListener("kiln.auto", ({ detail }) => follow(detail));
      api.addEventListener("reconnected", async () => follow(await read()));
      follow(current);
    },
  });
}
