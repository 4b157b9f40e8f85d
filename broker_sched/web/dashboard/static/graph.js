// Places the boxes of a run's graph with dagre, draws the edges, and zooms.

const [WIDTH, HEIGHT, GAP] = [200, 52, 56];
const frame = document.querySelector(".graph");
const svg = frame.querySelector("svg");
const boxes = () => [...svg.querySelectorAll("[data-step]")];
let [layout, shape, zoom] = [null, null, 1];

function layOut(count, edges) {
  const graph = new dagre.graphlib.Graph();
  graph.setGraph({ rankdir: "LR", ranksep: GAP, nodesep: 16, edgesep: 12, marginx: 12, marginy: 12 });
  for (let index = 0; index < count; index++) graph.setNode(`${index}`, { width: WIDTH, height: HEIGHT });
  for (const [parent, child] of edges) graph.setEdge(`${parent}`, `${child}`, {});
  dagre.layout(graph);
  return graph;
}

// An edge crosses a column on the level track that dagre has kept free, and bends only in the gaps.
function pathOf(edge) {
  const [from, to] = [layout.node(edge.v), layout.node(edge.w)];
  const tracks = layout.edge(edge).points.slice(1, -1).filter((_, index) => index % 2);
  let [x, y] = [from.x + WIDTH / 2, from.y];
  let path = `M${x} ${y}`;
  for (const next of [...tracks, to]) {
    const left = next.x - WIDTH / 2;
    path += `C${(x + left) / 2} ${y} ${(x + left) / 2} ${next.y} ${left} ${next.y}`;
    [x, y] = [next.x + WIDTH / 2, next.y];
    if (next !== to) path += `H${x}`;
  }
  return path;
}

function drawEdges() {
  const paths = layout.edges().map((edge) => {
    const path = document.createElementNS(svg.namespaceURI, "path");
    path.setAttribute("d", pathOf(edge));
    return path;
  });
  svg.querySelector(".edges").replaceChildren(...paths);
}

function zoomTo(scale, centre = middle()) {
  const { width, height } = layout.graph();
  zoom = Math.min(Math.max(scale, 0.02), 2);
  svg.setAttribute("viewBox", `0 0 ${width} ${height}`);
  svg.setAttribute("width", width * zoom);
  svg.setAttribute("height", height * zoom);
  frame.scrollTo(centre.x * zoom - frame.clientWidth / 2, centre.y * zoom - frame.clientHeight / 2);
}

function middle() {
  const [x, y] = [frame.scrollLeft + frame.clientWidth / 2, frame.scrollTop + frame.clientHeight / 2];
  return { x: x / zoom, y: y / zoom };
}

const focused = () => layout.node(`${boxes().findIndex((box) => "focus" in box.dataset)}`);

function draw() {
  const { edges } = svg.querySelector("[data-edges]").dataset;
  const newShape = JSON.stringify([edges, boxes().map((box) => box.dataset.step)]);
  frame.parentElement.hidden = !boxes().length;
  if (!boxes().length) return;
  if (newShape !== shape) {
    [layout, shape] = [layOut(boxes().length, JSON.parse(edges)), newShape];
    drawEdges();
    zoomTo(zoom, focused());
  }
  for (const [index, box] of boxes().entries()) {
    const { x, y } = layout.node(`${index}`);
    box.setAttribute("transform", `translate(${x - WIDTH / 2} ${y - HEIGHT / 2})`);
  }
}

const zooms = {
  in: () => zoomTo(zoom * 1.4),
  out: () => zoomTo(zoom / 1.4),
  fit: () => zoomTo(Math.min(frame.clientWidth / layout.graph().width, (0.65 * innerHeight) / layout.graph().height, 1)),
  focus: () => zoomTo(1, focused()),
};
for (const button of document.querySelectorAll("[data-zoom]")) {
  button.addEventListener("click", zooms[button.dataset.zoom]);
}
document.addEventListener("refreshed", draw);
draw();
