// A workflow's steps as a graph, from left to right.

import { h } from "./dom.js";
import { STATES, elapsed, ended, number, span } from "./format.js";
import { href, progress } from "./widgets.js";

/** In a larger run, the items of one step are drawn as one node. */
const FEW_STEPS = 24;
export const MOST_NODES = 300;
const [WIDTH, HEIGHT, COLUMN, ROW] = [164, 46, 212, 58];
/** The state that speaks for a node of several steps. */
const BY_URGENCY = ["failed", "running", "suspended", "pending", "held", "cancelled", "done"];

/** A step's name without its item. */
export const family = (step) => step.name.split("[")[0];

function nodesOf(steps) {
  const [nodes, byStep] = [new Map(), new Map()];
  for (const step of steps) {
    const key = steps.length > FEW_STEPS ? family(step) : step.id;
    if (!nodes.has(key)) nodes.set(key, { key, steps: [], before: new Set() });
    const node = nodes.get(key);
    node.steps.push(step);
    byStep.set(step.id, node);
    for (const other of step.flow.after.map((id) => byStep.get(id))) {
      if (other && other !== node) node.before.add(other);
    }
  }
  return [...nodes.values()];
}

/** Puts a node one column after all that it waits for, and drops the edges that longer paths imply. */
function rank(node) {
  if (node.ancestors) return;
  [node.ancestors, node.column] = [new Set(), 0];
  for (const other of node.before) {
    rank(other);
    node.column = Math.max(node.column, other.column + 1);
    for (const ancestor of other.ancestors) node.ancestors.add(ancestor);
  }
  node.edges = [...node.before].filter((other) => !node.ancestors.has(other));
  for (const other of node.before) node.ancestors.add(other);
}

/** The nodes with their places, or null if there are too many to draw. */
export function layOut(steps) {
  const nodes = nodesOf(steps);
  if (nodes.length > MOST_NODES) return null;
  for (const node of nodes) rank(node);
  const columns = [];
  for (const node of nodes) (columns[node.column] ??= []).push(node);
  const rows = Math.max(...columns.flat().map((node) => columns[node.column].length));
  for (const column of columns.filter(Boolean)) {
    // A node goes near the mean height of those that it waits for, so that few edges cross.
    const pull = (node) => node.edges.reduce((sum, other) => sum + (other.y ?? 0), 0) / (node.edges.length || 1);
    for (const [row, node] of column.toSorted((a, b) => pull(a) - pull(b)).entries()) {
      [node.x, node.y] = [node.column * COLUMN, (row + (rows - column.length) / 2) * ROW];
    }
  }
  return { nodes, width: (columns.length - 1) * COLUMN + WIDTH, height: (rows - 1) * ROW + HEIGHT };
}

function drawNode({ key, steps, x, y }, runId) {
  const counts = Object.fromEntries(STATES.map((state) => [state, steps.filter((step) => step.state === state).length]));
  const state = BY_URGENCY.find((it) => counts[it] > 0);
  const place = { key, "data-state": state, style: `left: ${x}px; top: ${y}px; width: ${WIDTH}px; height: ${HEIGHT}px` };
  const [step] = steps;
  if (steps.length > 1) {
    const link = href(`flows/${runId}`, { step: key, state: state === "failed" && state });
    const share = h("small.inline", progress(counts), `${number(ended(counts))}/${number(steps.length)}`);
    return h("a.node", { ...place, href: link, title: key }, h("b", key), share);
  }
  const note = step.reason?.code === "cached" ? "cached" : [state, elapsed(step) !== null && `, ${span(elapsed(step))}`];
  return h("a.node", { ...place, href: href(`jobs/${step.id}`), title: step.name }, h("b", step.name), h("small", note));
}

function drawEdge(from, to) {
  const [x1, y1, x2, y2] = [from.x + WIDTH, from.y + HEIGHT / 2, to.x, to.y + HEIGHT / 2];
  const bend = x2 - (COLUMN - WIDTH);
  return h("path.edge", { d: `M${x1},${y1}H${bend}C${bend + 24},${y1} ${x2 - 30},${y2} ${x2 - 5},${y2}H${x2}m-5,-4l5,4l-5,4` });
}

export function graph({ nodes, width, height }, runId) {
  const edges = h("svg", { width, height, "aria-hidden": "true" }, nodes.map((node) => node.edges.map((other) => drawEdge(other, node))));
  const canvas = h("div", { style: `width: ${width}px; height: ${height}px` }, edges, nodes.map((node) => drawNode(node, runId)));
  return h("div.graph", canvas);
}
