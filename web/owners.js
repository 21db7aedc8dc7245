// Knows which open workflow queued each prompt. Neither node ids nor a workflow's own id tell tabs apart.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const STORAGE = "Kiln.Prompts";
const KEPT = 512;
const NO_ID = "00000000-0000-0000-0000-000000000000";

// By the front end's own object, which stays the same when a workflow is saved under another name.
const prompts = new WeakMap();
// From before a reload, by path. Each list goes to the first workflow that has its path, and to no later one.
const restored = new Map(stored());

const store = () => app.extensionManager?.workflow;
const graphId = () => (app.rootGraph ?? app.graph).id ?? NO_ID;

function stored() {
  try {
    return Object.entries(JSON.parse(sessionStorage.getItem(STORAGE)) ?? {});
  } catch {
    return [];
  }
}

function save() {
  const entries = [...restored];
  for (const workflow of store()?.openWorkflows ?? []) {
    if (prompts.has(workflow)) entries.push([workflow.path, prompts.get(workflow)]);
  }
  try {
    sessionStorage.setItem(STORAGE, JSON.stringify(Object.fromEntries(entries)));
  } catch {
    // With the storage full, a reload loses the texts.
  }
}

function activeRecord() {
  const workflow = store()?.activeWorkflow;
  if (!workflow) return { ids: [], partial: [] };
  const earlier = restored.get(workflow.path);
  restored.delete(workflow.path);
  // Another file may have that path by now. A graph gets its id only when it is first loaded.
  const isSame = Array.isArray(earlier?.ids) && [graphId(), NO_ID].includes(earlier.graph);
  if (!prompts.has(workflow)) prompts.set(workflow, { ids: [], partial: [], ...(isSame && earlier) });
  return Object.assign(prompts.get(workflow), { graph: graphId() });
}

// `partial` has those that ran only some of the outputs.
export function promptsOfActiveWorkflow() {
  const { ids, partial } = activeRecord();
  return { ids: new Set(ids), partial: new Set(partial) };
}

export function followQueue(onQueued) {
  const queuePrompt = api.queuePrompt;
  api.queuePrompt = async function (...args) {
    // Before the request, during which the user may change tabs.
    const record = activeRecord();
    const answer = await queuePrompt.apply(this, args);
    if (answer?.prompt_id) {
      record.ids = [...record.ids, answer.prompt_id].slice(-KEPT);
      if (args[2]?.partialExecutionTargets?.length) record.partial = [...record.partial, answer.prompt_id].slice(-KEPT);
      save();
      onQueued();
    }
    return answer;
  };
  window.addEventListener("pagehide", save);
}
