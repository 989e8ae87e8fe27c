// Draws the top-down view and the panorama of one step as SVG.
const GREEN = "#00873e";
const ORANGE = "#e65100";
const BLUE = "#1565c0";
const RED = "#c62828";
const PINK = "#ad1457";
const BLACK = "#1d2430";
const TOP_DOWN_MARGIN_M = 3;
const STOP = -1; // STOP_NODE in episodes.py

function createSvgElement(tag, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return element;
}

const toDegrees = (radians) => (radians * 180) / Math.PI;
const clamp = (value, min, max) => Math.max(min, Math.min(max, value));
const makeCirclePath = (r) => `M ${-r} 0 a ${r} ${r} 0 1 0 ${2 * r} 0 a ${r} ${r} 0 1 0 ${-2 * r} 0`;

function getActionColour(node, step) {
  if (node === step.action) return ORANGE;
  return node === step.teacherAction ? GREEN : BLACK;
}

// Draw the agent's storey at `step`, in metres. `labels` maps the node of every listed action to its letter.
function drawTopDownView(svg, scan, episode, step, labels) {
  const { storeys, topDownImages } = scan;
  const storey = storeys[step.node];
  const points = scan.positions.map(([x, y]) => [x, -y]); // SVG's y axis points down.
  const framedNodes = [...episode.groundTruthPath, ...episode.trajectory, ...labels.keys()];
  const xs = framedNodes.map((node) => points[node][0]);
  const ys = framedNodes.map((node) => points[node][1]);
  const left = Math.min(...xs) - TOP_DOWN_MARGIN_M;
  const top = Math.min(...ys) - TOP_DOWN_MARGIN_M;
  const width = Math.max(...xs) + TOP_DOWN_MARGIN_M - left;
  const height = Math.max(...ys) + TOP_DOWN_MARGIN_M - top;
  const scale = Math.max(width, height) / 40; // Markers have the same size on the page at any zoom.
  svg.setAttribute("viewBox", [left, top, width, height].join(" "));
  svg.replaceChildren();

  function drawMarker(node, d, style, rotation = 0) {
    const transform = `translate(${points[node]}) rotate(${rotation}) scale(${scale})`;
    svg.append(createSvgElement("path", { d, transform, ...style }));
  }

  // Every move is `offset` to the right of its edge, so that all moves along one edge are visible.
  function drawPath(nodes, colour, offset, className) {
    for (const [index, target] of nodes.slice(1).entries()) {
      const source = nodes[index];
      const dx = (points[target][0] - points[source][0]) / scale;
      const dy = (points[target][1] - points[source][1]) / scale;
      const length = Math.hypot(dx, dy);
      const tip = length * (offset ? 0.65 : 0.4);
      const arrow = `M 0 ${offset} H ${length} M ${tip - 0.6} ${offset - 0.4} l 0.6 0.4 l -0.6 0.4 z`;
      const opacity = storeys[source] === storey || storeys[target] === storey ? 1 : 0.35;
      const style = { stroke: colour, fill: colour, "stroke-width": 0.28, opacity, class: className };
      drawMarker(source, arrow, style, toDegrees(Math.atan2(dy, dx)));
    }
  }

  if (topDownImages.length) {
    const [x, y, imageWidth, imageHeight] = scan.bounds;
    const layout = { x, y, width: imageWidth, height: imageHeight, preserveAspectRatio: "none" };
    svg.append(createSvgElement("image", { href: topDownImages[storey], opacity: 0.7, ...layout }));
  }
  for (const edge of scan.edges.filter((nodes) => nodes.some((node) => storeys[node] === storey))) {
    const style = { stroke: "#6b7686", "stroke-width": 0.06 * scale };
    svg.append(createSvgElement("polyline", { points: edge.map((node) => points[node]).join(" "), ...style }));
  }
  drawPath(episode.groundTruthPath, GREEN, 0, "ground-truth");
  drawPath(episode.trajectory, ORANGE, 0.6, "trajectory");
  if (episode.groundTruthPath.length) {
    const style = { fill: "none", stroke: GREEN, "stroke-width": 0.3, class: "goal" };
    drawMarker(episode.groundTruthPath.at(-1), makeCirclePath(1.3), style);
  }
  const viewCone = "M 0 0 L -1.2 -2.6 Q 0 -3.2 1.2 -2.6 z";
  drawMarker(step.node, viewCone, { fill: BLUE, opacity: 0.75, class: "agent" }, step.heading);
  drawMarker(episode.trajectory[0], "M -0.6 -0.6 h 1.2 v 1.2 h -1.2 z", { fill: BLACK, class: "start" });
  drawMarker(episode.trajectory.at(-1), makeCirclePath(0.55), { fill: ORANGE, stroke: "white", "stroke-width": 0.12 });
  if (episode.errorStep !== null) {
    const style = { stroke: RED, "stroke-width": 0.35, class: "error" };
    drawMarker(episode.steps[episode.errorStep].node, "M -1 -1 L 1 1 M -1 1 L 1 -1", style);
  }
  for (const [node, label] of labels) {
    const [x, y] = points[node];
    const style = { fill: getActionColour(node, step), "font-size": 1.7 * scale, "stroke-width": 0.45 * scale };
    svg.append(createSvgElement("text", { x: x + 0.8 * scale, y: y - 0.8 * scale, ...style }, label));
  }
}

// Draw the panorama at `step`, in degrees: x is to the right of the agent's heading, and y is below the horizon.
function drawPanorama(svg, scan, episode, step, labels, isStopStep) {
  const panorama = scan.panoramas[step.node];
  const toRelativeHeading = (heading) => ((((heading - step.heading + 180) % 360) + 360) % 360) - 180;
  const outline = { fill: "none", "stroke-width": 0.8 };
  svg.replaceChildren();

  function drawLabel(x, y, fill, text) {
    svg.append(createSvgElement("text", { x: clamp(x, -168, 168), y: clamp(y, -40, 43), fill }, text));
  }

  // The predicted object's box is larger and labelled below, so that it does not hide the target's.
  function drawObject(id, name, colour) {
    if (!panorama.objects?.[id]) return;
    const isPredicted = name === "predicted";
    const [heading, elevation, ...size] = panorama.objects[id];
    const [width, height] = size.map((angle) => Math.max(angle, 4) + (isPredicted ? 2 : 0));
    const x = toRelativeHeading(heading);
    const y = -elevation - height / 2;
    const style = { stroke: colour, class: name, ...outline };
    svg.append(createSvgElement("rect", { x: x - width / 2, y, width, height, ...style }));
    drawLabel(x, isPredicted ? y + height + 5 : y - 1.5, colour, `${name} ${id}`);
  }

  if (panorama.image) {
    // Two copies wrap around, and overlap slightly to hide the seam.
    for (const shift of [-360, 0]) {
      const layout = { x: toRelativeHeading(0) + shift, y: -45, width: 360.2, height: 90, preserveAspectRatio: "none" };
      svg.append(createSvgElement("image", { href: panorama.image, ...layout }));
    }
  }
  const [agentX, agentY] = scan.positions[step.node];
  for (const [node, isLocal] of step.actions) {
    if (!isLocal || node === STOP) continue;
    const [nodeX, nodeY] = scan.positions[node];
    const x = toRelativeHeading(toDegrees(Math.atan2(nodeX - agentX, nodeY - agentY)));
    const fill = getActionColour(node, step);
    svg.append(createSvgElement("path", { d: `M ${x} 31 l 3 6 h -6 z`, fill, stroke: "white", "stroke-width": 0.6 }));
    drawLabel(x, 43, fill, labels.get(node));
  }
  for (const [instanceIndex, wordIndex] of step.instances) {
    const [heading, elevation, diameter] = panorama.instances[instanceIndex];
    const cx = toRelativeHeading(heading);
    const cy = clamp(-elevation, -42, 42);
    const r = clamp(diameter / 2, 3, 22);
    svg.append(createSvgElement("circle", { cx, cy, r, stroke: PINK, class: "instance", ...outline }));
    drawLabel(cx, cy - r - 1.5, PINK, episode.words[wordIndex]?.trim() ?? "");
  }
  drawObject(episode.objects?.target, "target", GREEN);
  if (isStopStep) drawObject(episode.objects?.predicted, "predicted", ORANGE);
}
