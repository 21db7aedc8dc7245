// Shows what each Kiln node reports. The front end's own progress text turns addresses and <a> tags into links and
// drops other text in angle brackets, and these messages quote files and errors. So this only ever sets textContent.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { followQueue, promptsOfActiveWorkflow } from "./owners.js";

const WIDGET = "kiln_status";
const REPORTS = new Set(["KilnReport", "KilnBenchmark"]);
const ACTIVE = 0; // the mode of a node that is neither bypassed nor muted
const KEPT = 256;

// What the server says of each prompt's nodes, in the order in which the prompts started.
let boards = new Map();
// While a workflow loads, its nodes are there before it has become the active one.
let loads = 0;
let started;
let isRefreshing = false;
let cameMeanwhile = [];

const statusOf = (node) => node?.widgets?.find((widget) => widget.name === WIDGET);

function addStatus(node) {
  const element = document.createElement("div");
  element.className = "kiln-status";
  element.setAttribute("role", "status");
  element.style.cssText =
    "font: 12px/1.35 sans-serif; color: var(--input-text); white-space: pre-wrap; overflow-wrap: anywhere;" +
    "overflow-y: auto; user-select: text; cursor: text";
  const isReport = REPORTS.has(node.comfyClass);
  const widget = node.addDOMWidget(WIDGET, "kiln-status", element, {
    serialize: false, // keeps it out of the prompt
    hideOnZoom: false,
    getValue: () => element.textContent,
    setValue: () => {}, // the front end would put back the text of another workflow's node of the same id
    getMinHeight: () => (isReport ? 200 : 70), // more would resize the nodes of saved workflows
  });
  widget.serialize = false; // and out of the saved workflow
  const [width, height] = node.computeSize();
  node.setSize([Math.max(width, isReport ? 480 : 300), height + (isReport ? 100 : 60)]);
}

// The text of a node by its id in the prompt. Until a running prompt has news, the one before it is still of use.
function textsOfActiveWorkflow() {
  const own = promptsOfActiveWorkflow();
  const [latest, before] = [...boards.values()].filter((board) => own.has(board.prompt_id)).reverse();
  const textIn = (board, id, type) => ((board?.nodes[id]?.type ?? type) === type ? board?.nodes[id]?.text : undefined);
  return (id, type) => {
    const text = textIn(latest, id, type);
    const earlier = text === "" && latest.running && textIn(before, id, type);
    return earlier ? `The run before this one:\n${earlier}` : text;
  };
}

// Inside subgraphs an id is a path, as in "12:5". The copies of a subgraph share its nodes.
function collect(graph, path, isActive, textOf, found) {
  for (const node of graph.nodes) {
    const runs = isActive && node.mode === ACTIVE;
    const id = `${path}${node.id}`;
    if (node.subgraph) collect(node.subgraph, `${id}:`, runs, textOf, found);
    else if (statusOf(node)) found.set(node, [...(found.get(node) ?? []), [id, runs && textOf(id, node.comfyClass)]]);
  }
  return found;
}

function render() {
  if (loads) return;
  try {
    for (const [node, copies] of collect(app.rootGraph ?? app.graph, "", true, textsOfActiveWorkflow(), new Map())) {
      const texts = copies.filter(([, text]) => text).map(([id, text]) => (copies.length > 1 ? `#${id}\n${text}` : text));
      const { element } = statusOf(node);
      // Setting an equal text would drop the user's selection.
      if (element.textContent !== texts.join("\n\n")) element.textContent = texts.join("\n\n");
    }
  } catch (error) {
    console.error("Kiln could not show its status", error);
  }
}

function take(board) {
  boards.set(board.prompt_id, board);
  if (boards.size > KEPT) boards.delete(boards.keys().next().value);
}

// For what has happened while the page was away, a restart of the server included.
async function refresh() {
  const client = api.clientId ?? window.name;
  if (isRefreshing || !client) return;
  [isRefreshing, cameMeanwhile] = [true, []];
  try {
    const answer = await api.fetchApi(`/kiln/texts?client_id=${encodeURIComponent(client)}`);
    const listed = answer.ok ? await answer.json() : [];
    boards = new Map();
    [...listed, ...cameMeanwhile].forEach(take);
    render();
  } catch {
    // The server is away, and this runs again when it is back.
  } finally {
    isRefreshing = false;
  }
}

function followLoads() {
  // A workflow in API format is opened by another way.
  app.extensionManager?.workflow?.$onAction?.(({ name, after }) => name === "openWorkflow" && after(render));
  const loadGraphData = app.loadGraphData;
  app.loadGraphData = async function (...args) {
    loads++;
    try {
      return await loadGraphData.apply(this, args);
    } finally {
      loads--;
      render();
    }
  };
}

app.registerExtension({
  name: "Kiln.Status",
  nodeCreated(node) {
    if (node.constructor.nodeData?.category === "kiln") addStatus(node);
  },
  setup() {
    followQueue(render);
    followLoads();
    api.addEventListener("kiln.texts", ({ detail }) => {
      if (isRefreshing) cameMeanwhile.push(detail);
      take(detail);
      render();
    });
    api.addEventListener("execution_start", ({ detail }) => (started = detail.prompt_id));
    api.addEventListener("kiln.status", ({ detail }) => {
      // A server that cannot follow its prompts, as on too old a torch, sends only these.
      if (detail.prompt_id || !started) return;
      take({ prompt_id: started, nodes: { ...boards.get(started)?.nodes, [detail.node]: { text: detail.text } } });
      render();
    });
    api.addEventListener("graphChanged", render);
    api.addEventListener("reconnected", refresh);
    refresh();
  },
});
