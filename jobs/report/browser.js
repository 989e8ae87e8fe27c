// The episode browser. Its whole state is in the URL's fragment. Data enters the page only as text, never as HTML.
const getElement = (id) => document.getElementById(id);
const data = JSON.parse(getElement("data").textContent);
const { scoreNames, hasGlobalBranch, metrics, outcomeCounts, scans, episodes } = data;
const ALL_OUTCOMES = "all";
const ANY_FAILURE = "any failure";

const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const readState = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

// Return the fragment of the current state with `changes`. An empty value removes its key.
function buildFragment(changes) {
  const entries = Object.entries({ ...readState(), ...changes }).filter(([, value]) => value);
  return `#${new URLSearchParams(entries)}`;
}

function createElement(tag, text, properties = {}) {
  return Object.assign(document.createElement(tag), { textContent: text }, properties);
}

function createRow(cells, cellTag = "td") {
  const row = document.createElement("tr");
  row.append(...cells.map((cell) => createElement(cellTag, cell)));
  return row;
}

function matchesOutcome(outcome, filter) {
  if (filter === ANY_FAILURE) return !["success", "not scored"].includes(outcome);
  return filter === ALL_OUTCOMES || filter === outcome;
}

// Return the episodes to list. An exact id takes precedence, and otherwise the selected episode is always listed.
function filterEpisodes({ outcome = ALL_OUTCOMES, search = "", episode: selectedId }) {
  const query = search.trim().toLowerCase();
  const exactMatches = episodes.filter(({ id }) => id.toLowerCase() === query);
  if (exactMatches.length) return exactMatches;
  const matchesQuery = ({ id, scan, words }) => `${id} ${scan} ${words.join("")}`.toLowerCase().includes(query);
  return episodes.filter(
    (episode) => episode.id === selectedId || (matchesOutcome(episode.outcome, outcome) && matchesQuery(episode)),
  );
}

// Return whether the episode reached its step limit at `stepIndex`, so that the predicted move was not executed.
function isTruncated(episode, stepIndex) {
  return stepIndex === episode.steps.length - 1 && episode.steps[stepIndex].action !== STOP;
}

const formatLabel = (index) => (index < 26 ? String.fromCharCode(65 + index) : `${index + 1}`); // A to Z, then 27
const formatAction = (node, labels) => (node === STOP ? "STOP" : labels.get(node));

function renderBrowser() {
  const state = readState();
  const matches = filterEpisodes(state);
  const episode = state.episode ? episodes.find(({ id }) => id === state.episode) : matches[0];
  getElement("outcome").value = state.outcome ?? ALL_OUTCOMES;

  // Inputs are updated only on a change, which preserves the caret and the scroll position.
  const search = state.search ?? "";
  if (getElement("search").value !== search) getElement("search").value = search;
  const list = getElement("episodes");
  if (list.length !== matches.length || matches.some(({ id }, index) => list.options[index].value !== id)) {
    list.replaceChildren(...matches.map(({ id, outcome }) => new Option(`${id}: ${outcome}`, id)));
  }
  list.value = episode?.id ?? "";

  getElement("episode").hidden = !episode;
  getElement("not-found").hidden = Boolean(episode);
  if (!episode) return;
  const requestedIndex = state.step - 1;
  renderEpisode(episode, episode.steps[requestedIndex] ? requestedIndex : (episode.errorStep ?? 0));
}

function renderEpisode(episode, stepIndex) {
  const scan = scans[episode.scan];
  const step = episode.steps[stepIndex];
  const nodes = step.actions.map(([node]) => node).filter((node) => node !== STOP);
  const labels = new Map(nodes.map((node, index) => [node, formatLabel(index)]));

  renderSummary(episode);
  const words = episode.words.map((word, index) =>
    createElement("span", word, { style: `background: rgba(255, 193, 7, ${(step.attention[index] ?? 0) / 10})` }),
  );
  getElement("instruction").replaceChildren(...words);
  renderStepLinks(episode, stepIndex);
  getElement("step-description").textContent = describeStep(episode, stepIndex, labels);
  renderActionTable(step, labels, isTruncated(episode, stepIndex));
  drawTopDownView(getElement("top-down"), scan, episode, step, labels);
  getElement("ground-truth-legend").hidden = !episode.groundTruthPath.length;
  renderPanorama(scan, episode, stepIndex, labels);
}

function renderSummary(episode) {
  const parts = [episode.scan];
  if (episode.objects) {
    const { target, predicted } = episode.objects;
    if (target !== null) parts.push(`target ${target}`);
    parts.push(`predicted ${predicted ?? "no object"}`);
  }
  for (const [name, value] of Object.entries(episode.metrics)) {
    parts.push(`${metrics[name].short} ${value} ${metrics[name].unit}`);
  }
  const heading = createElement("b", `${episode.id}: ${episode.outcome}`);
  getElement("summary").replaceChildren(heading, ` · ${parts.join(" · ")}`);
}

function renderStepLinks(episode, currentIndex) {
  const links = episode.steps.map((step, index) => {
    const link = createElement("a", index + 1, { href: buildFragment({ episode: episode.id, step: index + 1 }) });
    link.classList.toggle("deviation", step.teacherAction !== null && step.teacherAction !== step.action);
    link.classList.toggle("error", index === episode.errorStep);
    if (index === currentIndex) link.setAttribute("aria-current", "step");
    return link;
  });
  getElement("steps").replaceChildren("Step ", ...links);
}

function renderPanorama(scan, episode, stepIndex, labels) {
  const step = episode.steps[stepIndex];
  const panorama = scan.panoramas[step.node];
  const frame = getElement("panorama-frame");
  frame.hidden = !panorama;
  getElement("panorama-legend").hidden = !panorama?.image;
  getElement("instance-legend").hidden = !step.instances.length;
  getElement("attention-legend").hidden = !/[1-9]/.test(step.attention);

  let notice = "";
  if (!scan.topDownImages.length) {
    notice = "These shards contain no Gaussians, so there is nothing to render.";
  } else if (!panorama?.image) {
    notice = `This viewpoint has no panorama. To render every step, run gsvln report --episode ${episode.id}.`;
  }
  getElement("panorama-notice").textContent = notice;
  if (panorama) drawPanorama(getElement("panorama"), scan, episode, step, labels, stepIndex === episode.stopStep);
  frame.scrollLeft = (frame.scrollWidth - frame.clientWidth) / 2;
}

function describeStep(episode, stepIndex, labels) {
  const { node, action, teacherAction, actions } = episode.steps[stepIndex];
  const sentences = [`Viewpoint ${scans[episode.scan].viewpoints[node]}.`];
  if (stepIndex === episode.errorStep) {
    if (episode.outcome === "wrong object") sentences.push("The agent predicted the wrong object here.");
    else if (action !== teacherAction) sentences.push("This is the first wrong step.");
  }
  const actionName = formatAction(action, labels);
  if (isTruncated(episode, stepIndex)) {
    sentences.push(`The agent predicted ${actionName}, but had reached the step limit.`);
  } else {
    const isJump = actions.some(([actionNode, isLocal]) => actionNode === action && !isLocal);
    sentences.push(`The agent selected ${actionName}${isJump ? ", a jump to a previously observed node" : ""}.`);
  }
  if (teacherAction !== null) {
    const teacherActionName = teacherAction === action ? "the same" : formatAction(teacherAction, labels);
    sentences.push(`The teacher action is ${teacherActionName}.`);
  }
  if (stepIndex === episode.steps.length - 1 && stepIndex !== episode.stopStep) {
    sentences.push(`The agent then backtracked to step ${episode.stopStep + 1}, where STOP was most probable.`);
  }
  return sentences.join(" ");
}

function renderActionTable(step, labels, isTruncatedStep) {
  const header = createRow(["Action", "%", ...scoreNames, ...(hasGlobalBranch ? ["global"] : [])], "th");
  const rows = step.actions.map(([node, isLocal, probability, globalScore, ...localScores]) => {
    const notes = [];
    if (!isLocal) notes.push("jump");
    if (node === step.action) notes.push(isTruncatedStep ? "not executed" : "selected");
    if (node === step.teacherAction) notes.push("teacher");
    const name = formatAction(node, labels) + (notes.length ? ` (${notes.join(", ")})` : "");
    const scores = hasGlobalBranch ? [...localScores, globalScore] : [sum(localScores) + globalScore];
    const row = createRow([name, ...[probability, ...scores].map((value) => value.toFixed(1))]);
    if (!isLocal) row.cells[2].colSpan = scoreNames.length;
    row.cells[0].style.color = getActionColour(node, step);
    row.classList.toggle("selected", node === step.action && !isTruncatedStep);
    return row;
  });
  const unlistedProbability = 100 - sum(step.actions.map(([, , probability]) => probability));
  if (unlistedProbability > 1) rows.push(createRow(["Other jumps", unlistedProbability.toFixed(1)]));
  getElement("actions").replaceChildren(header, ...rows);
}

function populateOutcomeFilter() {
  for (const filter of [ALL_OUTCOMES, ANY_FAILURE, ...outcomeCounts.map(([outcome]) => outcome)]) {
    const reportCount = episodes.filter(({ outcome }) => matchesOutcome(outcome, filter)).length;
    const splitCount = sum(outcomeCounts.map(([outcome, count]) => (matchesOutcome(outcome, filter) ? count : 0)));
    const countText = reportCount === splitCount ? reportCount : `${reportCount} of ${splitCount}`;
    if (splitCount) getElement("outcome").add(new Option(`${filter} (${countText})`, filter));
  }
}

populateOutcomeFilter();
getElement("outcome").onchange = ({ target }) => {
  location.hash = buildFragment({ outcome: target.value, episode: "", step: "" });
};
getElement("episodes").onchange = ({ target }) => {
  location.hash = buildFragment({ episode: target.value, step: "" });
};
getElement("search").oninput = ({ target }) => {
  location.replace(buildFragment({ search: target.value, episode: "", step: "" })); // Typing adds no history entries.
  renderBrowser();
};
getElement("filters").onsubmit = (event) => event.preventDefault();
window.onhashchange = renderBrowser;
window.onpageshow = renderBrowser;
renderBrowser();
if (readState().episode) getElement("episode").scrollIntoView();
