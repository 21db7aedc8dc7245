// What the server says of each prompt, and which of that belongs to the workflow that is open.
import { api } from "../../scripts/api.js";
import { followQueue, promptsOfActiveWorkflow } from "./owners.js";

const KEPT = 256;

// In the order in which the prompts started.
let boards = new Map();
let started;
let isRefreshing = false;
let cameMeanwhile = [];
const listeners = [];

export const onNews = (listener) => listeners.push(listener);
export const everyBoard = () => [...boards.values()];
const tell = () => listeners.forEach((listener) => listener());

// Gives a function from a node's id in the prompt to its text, its brief and the prompt that they are about.
export function textsOfActiveWorkflow() {
  const { ids, partial } = promptsOfActiveWorkflow();
  const own = everyBoard()
    .filter((board) => ids.has(board.prompt_id))
    .reverse();
  return (id, type) => {
    for (const board of own) {
      const card = (board.nodes[id]?.type ?? type) === type ? board.nodes[id] : undefined;
      if (card?.text && board === own[0]) return { ...card, prompt: board.prompt_id };
      if (card?.text) {
        const when = board === own[1] ? "The run before this one" : "An earlier run";
        const brief = card.building ? card.brief : card.brief && `${card.brief} (earlier run)`;
        return { ...card, text: `${when}:\n${card.text}`, brief, prompt: board.prompt_id };
      }
      // A prompt says nothing of a node until it has news, nor of one that it leaves out to run a single output.
      if (!partial.has(board.prompt_id) && !(card && board.running)) break;
    }
    return { text: "", brief: "", prompt: own[0]?.prompt_id };
  };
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
    tell();
  } catch {
    // The server is away, and this runs again when it is back.
  } finally {
    isRefreshing = false;
  }
}

export function followServer() {
  followQueue(tell);
  api.addEventListener("kiln.texts", ({ detail }) => {
    if (isRefreshing) cameMeanwhile.push(detail);
    take(detail);
    tell();
  });
  api.addEventListener("execution_start", ({ detail }) => (started = detail.prompt_id));
  api.addEventListener("kiln.status", ({ detail }) => {
    // A server that cannot follow its prompts, as on too old a torch, sends only these.
    if (detail.prompt_id || !started) return;
    take({ prompt_id: started, nodes: { ...boards.get(started)?.nodes, [detail.node]: { text: detail.text } } });
    tell();
  });
  api.addEventListener("reconnected", refresh);
  refresh();
}
