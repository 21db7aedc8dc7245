// Shows what each Kiln node reports. The front end's own progress text turns addresses and <a> tags into links and
// drops other text in angle brackets, and these messages quote files and errors. So this only ever sets textContent.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { showIndicator } from "./indicator.js";
import { followServer, onNews, textsOfActiveWorkflow } from "./texts.js";

const WIDGET = "kiln_status";
const REPORTS = new Set(["KilnReport", "KilnBenchmark"]);
const ACTIVE = 0; // the mode of a node that is neither bypassed nor muted
const MAX_GROWTH = 400;
// The front end tells of neither a node's new mode nor its being drawn anew, so this looks.
const LOOK_MS = 300;

// While a workflow loads, its nodes are there before it has become the active one.
let loads = 0;
// For each node: the height that it was given for its text, and by how much that has grown it.
const grown = new WeakMap();
const badges = new WeakMap();

const statusOf = (node) => node?.widgets?.find((widget) => widget.name === WIDGET);
const growthOf = (node) => (grown.get(node)?.height === node.size[1] ? grown.get(node).by : 0);
const inNodes2 = (node, selector) =>
  node.graph === app.canvas.graph && document.querySelector(`[data-node-id="${CSS.escape(node.id)}"] ${selector}`);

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
    getMinHeight: () => (isReport ? 200 : 46), // more would resize the nodes of saved workflows
  });
  widget.serialize = false; // and out of the saved workflow
  const [width, height] = node.computeSize();
  node.setSize([Math.max(width, isReport ? 480 : 300), height + (isReport ? 100 : 60)]);
  const onSerialize = node.onSerialize;
  node.onSerialize = function (data) {
    // Growing for a text is no change to the workflow, and no step to undo.
    if (growthOf(this)) data.size = [data.size[0], grown.get(this).own];
    return onSerialize?.call(this, data);
  };
}

// On the classic canvas. Nodes 2.0 makes room by itself.
function fit(node, element) {
  const before = grown.get(node);
  const isLaidOut = element.clientHeight && !element.closest("[data-node-id]");
  if (!isLaidOut || REPORTS.has(node.comfyClass) || before?.text === element.textContent) return;
  const range = document.createRange();
  range.selectNodeContents(element);
  const scale = element.getBoundingClientRect().height / element.offsetHeight;
  const lacking = range.getBoundingClientRect().height / scale + 4 - element.clientHeight;
  // The element follows the node's height only when the canvas is drawn.
  const room = statusOf(node).computedHeight - 2 * statusOf(node).margin;
  if (Math.abs(room - element.offsetHeight) > 2 || (before && Math.abs(room - before.room) > 2 && growthOf(node))) return;
  const was = growthOf(node);
  const own = was ? before.own : node.size[1];
  const by = Math.min(Math.max(Math.ceil(was + lacking), 0), MAX_GROWTH);
  if (by !== was) node.setSize([node.size[0], own + by]);
  grown.set(node, { own, by, height: node.size[1], room: room + by - was, text: element.textContent });
  node.setDirtyCanvas(true, true);
}

function showOnNode(node, copies) {
  const texts = copies.filter(({ text }) => text).map(({ id, text }) => (copies.length > 1 ? `#${id}\n${text}` : text));
  const { element } = statusOf(node);
  // Setting an equal text would drop the user's selection.
  if (element.textContent !== texts.join("\n\n")) element.textContent = texts.join("\n\n");
  // After an undo or a change of tab, Nodes 2.0 keeps showing the element of the node that had this id before.
  const shown = inNodes2(node, ".kiln-status");
  if (shown && shown !== element) shown.replaceWith(element);
  fit(node, element);
}

// Nodes 2.0 reads a node's badges only once, so there it is an element.
function showOnSubgraph(node, cards) {
  const brief = (cards.find(({ busy }) => busy) ?? cards.find((card) => card.brief))?.brief;
  const text = brief ? `Kiln: ${brief}` : "";
  if (text && !badges.has(node)) {
    node.badges.push(() => new window.LGraphBadge({ text: window.LiteGraph.vueNodesMode ? "" : badges.get(node) }));
  }
  if ((badges.get(node) ?? "") !== text) {
    badges.set(node, text);
    node.setDirtyCanvas(true, true);
  }
  const body = text && inNodes2(node, '[data-testid^="node-body"]');
  if (!body) return undefined;
  const line = body.querySelector(".kiln-badge") ?? body.appendChild(document.createElement("div"));
  if (line.textContent !== text) {
    Object.assign(line, { className: "kiln-badge", textContent: text }).style.cssText = "font-size: 12px; padding: 0 12px";
  }
  return line;
}

// Inside subgraphs an id is a path, as in "12:5". The copies of a subgraph share its nodes.
function collect(graph, path, isActive, cardOf, found) {
  return graph.nodes.flatMap((node) => {
    const runs = isActive && node.mode === ACTIVE;
    const id = `${path}${node.id}`;
    if (!node.subgraph && !statusOf(node)) return [];
    const cards = node.subgraph
      ? collect(node.subgraph, `${id}:`, runs, cardOf, found)
      : [{ id, ...(runs && cardOf(id, node.comfyClass)) }];
    found.set(node, [...(found.get(node) ?? []), ...cards]);
    return cards;
  });
}

function render() {
  if (loads) return;
  try {
    const [found, cardOf] = [new Map(), textsOfActiveWorkflow()];
    const cards = collect(app.rootGraph ?? app.graph, "", true, cardOf, found);
    const lines = [...found].map(([node, copies]) => (node.subgraph ? showOnSubgraph : showOnNode)(node, copies));
    document.querySelectorAll(".kiln-badge").forEach((line) => lines.includes(line) || line.remove());
    showIndicator(cardOf, cards);
  } catch (error) {
    console.error("Kiln could not show its status", error);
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
    onNews(render);
    followServer();
    followLoads();
    api.addEventListener("graphChanged", render);
    setInterval(() => document.hidden || render(), LOOK_MS);
  },
});
