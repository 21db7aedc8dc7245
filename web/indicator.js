// The switch's one place on the canvas: a button in the top bar, which opens the report. It only ever sets textContent.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { isOn, post } from "./switch.js";
import { everyBoard } from "./texts.js";

const SWITCH = "kiln:auto";
const LOOK =
  "font: 12px/1.35 sans-serif; color: var(--input-text); background: var(--comfy-menu-bg);" +
  "border: 1px solid var(--border-color); border-radius: 6px; padding: 6px 10px;";

function make(tag, className, style, properties = {}) {
  const element = Object.assign(document.createElement(tag), { className }, properties);
  element.style.cssText = style;
  return element;
}

const panel = make(
  "div",
  "kiln-panel",
  `${LOOK} position: fixed; inset: 110px 16px auto auto; margin: 0; padding: 12px; width: min(560px, 90vw)`,
  { popover: "auto" },
);
const report = make(
  "div",
  "kiln-report",
  "white-space: pre-wrap; overflow-wrap: anywhere; overflow-y: auto; max-height: 60vh; user-select: text",
);
const outcome = make("span", "kiln-outcome", "");
const button = make(
  "button",
  "kiln-indicator",
  `${LOOK} max-width: 340px; overflow: hidden; text-overflow: ellipsis; white-space: nowrap; cursor: pointer`,
  { popoverTargetElement: panel },
);

let card;
// What the open report was made for.
let reported;

async function updateReport() {
  const wanted = panel.matches(":popover-open") ? JSON.stringify(card) : undefined;
  if (wanted === reported || !(reported = wanted)) return;
  try {
    const answer = await api.fetchApi(`/kiln/report?prompt_id=${encodeURIComponent(card.prompt ?? "")}`);
    const { text } = await answer.json();
    if (wanted === reported) report.textContent = text;
  } catch {
    report.textContent = "The server does not answer.";
  }
}

function freeButton(textContent, scope) {
  async function onclick() {
    outcome.textContent = "Waiting for the step to end";
    outcome.textContent = await post("/kiln/free", { scope }).then(
      () => "Freed.",
      (error) => error.message,
    );
    reported = undefined;
  }
  return make("button", "", `${LOOK} margin: 10px 8px 0 0; cursor: pointer`, { textContent, onclick });
}

panel.append(report, freeButton("Free memory", "memory"), freeButton("Free memory and disk", "memory and disk"), outcome);
panel.addEventListener("toggle", () => {
  outcome.textContent = "";
  updateReport();
});

// `ofNodes` has what the workflow's own Kiln nodes say.
export function showIndicator(cardOf, ofNodes) {
  if (!isOn()) return [button, panel].forEach((element) => element.remove());
  if (!panel.isConnected) document.body.append(panel);
  if (!button.parentNode) app.menu.element.prepend(button);
  const own = cardOf(SWITCH, "KilnAuto");
  card = ofNodes.find(({ busy }) => busy) ?? (own.text ? own : (ofNodes.find(({ brief }) => brief) ?? own));
  const isBuilding = everyBoard().some((board) => board.nodes[SWITCH]?.building);
  const label = `Kiln: ${card.brief || (isBuilding ? "building for an earlier run" : "on")}`;
  if (button.textContent !== label) button.textContent = label;
  button.title = card.text;
  updateReport();
}
