// Shows what each Kiln node reports. The front end's own progress text turns addresses and <a> tags into links and
// drops other text in angle brackets, and these messages quote files and errors. So this only ever sets textContent.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const WIDGET = "kiln_status";
const REPORTS = new Set(["KilnReport", "KilnBenchmark"]);
const ACTIVE = 0; // the mode of a node that is neither bypassed nor muted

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
    setValue: (text) => (element.textContent = text),
    getMinHeight: () => (isReport ? 200 : 70),
  });
  widget.serialize = false; // and out of the saved workflow
  const [width, height] = node.computeSize();
  node.setSize([Math.max(width, isReport ? 480 : 300), height]);
}

// Inside subgraphs an id is a path, as in "12:5".
function findNode(id) {
  let node = { subgraph: app.rootGraph ?? app.graph };
  for (const part of String(id).split(":")) node = node?.subgraph?.getNodeById(part);
  return node;
}

// A node that takes no part in this run must not show the summary of an earlier one.
function clearSkipped(graph, skipped) {
  for (const node of graph.nodes) {
    const isSkipped = skipped || node.mode !== ACTIVE;
    if (node.subgraph) clearSkipped(node.subgraph, isSkipped);
    else if (isSkipped && statusOf(node)) statusOf(node).value = "";
  }
}

app.registerExtension({
  name: "Kiln.Status",
  nodeCreated(node) {
    if (node.constructor.nodeData?.category === "kiln") addStatus(node);
  },
  setup() {
    api.addEventListener("kiln.status", ({ detail }) => {
      const widget = statusOf(findNode(detail.node));
      if (widget) widget.value = detail.text;
    });
    api.addEventListener("execution_start", () => clearSkipped(app.rootGraph ?? app.graph, false));
  },
});
