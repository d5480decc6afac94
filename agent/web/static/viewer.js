// @ts-check
// The viewer's controls: two linked panes, mouse and keyboard handlers, and the form fields that they set.
import { PLANES, Pane, fetchData, getGridCentre, getFlatOffset, getVoxelIndex } from "./pane.js";

/** @typedef {import("./pane.js").Point} Point */
/** @type {(selector: string, root?: ParentNode) => any} */
const queryElement = (selector, root = document) => root.querySelector(selector);
/** @type {HTMLElement} */
const viewer = queryElement(".viewer");
const tools = queryElement(".tools").elements;
const pointerForm = queryElement("[data-pointer]");
const prompt = queryElement(".prompt");
const cards = /** @type {HTMLElement[]} */ ([...document.querySelectorAll("[data-nodule]")]);
const studyUrl = `/studies/${viewer.dataset.study}`;
const NODULE_VIEW_WIDTH_MM = 140;
/** @type {import("./pane.js").View} */
const view = { plane: "axial", widthMm: NODULE_VIEW_WIDTH_MM, level: -600, window: 1500, slab: false, outlines: true };
/** @type {{view: object, focus: Point, selectedNumber: number, prior?: string, openIds: string[], scroll: number} | null} */
const savedState = JSON.parse(sessionStorage.getItem(studyUrl) ?? "null");
/** @type {Pane} */ let current;
/** @type {Pane | undefined} */ let prior;
/** @type {(import("./pane.js").Grid & {displacements: Float32Array}) | null} */ let displacementField = null;
/** @type {HTMLButtonElement | null} The mask-edit button that awaits a drawing. */ let drawButton = null;
// Offset in mm that a matched nodule, or unlinked scrolling, adds to the displacement field.
let priorOffset = [0, 0, 0];
let selectedNumber = 0;

/** @param {HTMLElement} figure */
async function loadPane(figure) {
  try {
    return new Pane(figure, await (await fetchData(`${studyUrl}/scans/${figure.dataset.scan}`)).json(), view);
  } catch (error) {
    queryElement("figcaption", figure).textContent = "The images are not here, or do not form a usable series.";
    throw error;
  }
}

/** Transform `point` from the current scan to the scan of `target`. @param {Point} point @param {Pane} target */
function transformToPrior(point, target) {
  const offset = displacementField && 3 * getFlatOffset(displacementField, getVoxelIndex(displacementField, point));
  const [currentCentre, targetCentre] = [current.scan, target.scan].map(getGridCentre);
  return point.map((mm, axis) => mm + (displacementField ? displacementField.displacements[(offset ?? 0) + axis] : targetCentre[axis] - currentCentre[axis]));
}

function updatePriorOffset() {
  if (prior) priorOffset = transformToPrior(current.focus, prior).map((mm, axis) => (prior?.focus[axis] ?? mm) - mm);
}

function redrawPanes() {
  const sliceInput = pointerForm.elements.slice, targetPane = viewer.dataset.targetPane === "prior" ? prior : current;
  [sliceInput.max, sliceInput.value] = [current.sliceCount - 1, current.index];
  [..."xyz"].forEach((name, axis) => (pointerForm.elements[name].value = targetPane?.pointer?.[axis] ?? ""));
  if (queryElement("[data-needs-pointer]")) queryElement("[data-needs-pointer]").disabled = !targetPane?.pointer;
  for (const pane of [current, prior]) pane?.draw();
  dispatchEvent(new Event("activity"));
}

/** @param {Pane} pane @param {number} index */
function scrollToSlice(pane, index) {
  const isLinked = prior && tools.linked.checked, { normal } = PLANES[view.plane];
  if (isLinked && pane === prior) current.setSliceIndex(current.index + index - pane.index);
  else pane.setSliceIndex(index);
  if (prior && isLinked) prior.focus[normal] = transformToPrior(current.focus, prior)[normal] + priorOffset[normal];
  else updatePriorOffset();
  clearOverlays();
  redrawPanes();
}

function clearOverlays() {
  for (const pane of [current, prior]) if (pane) [pane.pointer, pane.polyline] = [null, []];
}

/** @param {Point} position @param {Point} [priorPosition] */
function centreOn(position, priorPosition) {
  current.focus = [...position];
  if (prior) prior.focus = [...(priorPosition ?? transformToPrior(position, prior))];
  updatePriorOffset();
  clearOverlays();
  redrawPanes();
}

/** @param {Pane | undefined} pane */
const getSelectedPosition = (pane) => pane?.scan.nodules.find(({ number }) => number === selectedNumber)?.position;

/** @param {HTMLElement | undefined} card */
function selectNodule(card, shouldMove = true) {
  selectedNumber = Number(card?.dataset.nodule);
  for (const candidate of cards) candidate.setAttribute("aria-current", `${candidate === card}`);
  const position = getSelectedPosition(current);
  if (!position || !shouldMove) return;
  view.widthMm = Math.min(view.widthMm, NODULE_VIEW_WIDTH_MM);
  centreOn(position, getSelectedPosition(prior));
}

async function loadPrior() {
  const figure = queryElement('[data-pane="prior"]');
  Object.assign(figure.dataset, { scan: tools.prior.value, day: tools.prior.selectedOptions[0].text });
  const pane = await loadPane(figure);
  if (figure.dataset.scan !== tools.prior.value) return;
  [prior, displacementField] = [pane, null];
  // Until the displacement field is loaded, use the offset between the selected nodule's two positions.
  const [currentPosition, priorPosition] = [getSelectedPosition(current), getSelectedPosition(prior)];
  centreOn(current.focus, currentPosition && priorPosition && current.focus.map((mm, axis) => mm - currentPosition[axis] + priorPosition[axis]));
  const field = await (await fetchData(`${studyUrl}/scans/${figure.dataset.scan}/alignment`)).json();
  if (prior !== pane) return;
  displacementField = { ...field, displacements: new Float32Array(Uint8Array.from(atob(field.displacements), (character) => character.charCodeAt(0)).buffer) };
  const isAtNodule = currentPosition && priorPosition && Math.hypot(...currentPosition.map((mm, axis) => mm - current.focus[axis])) < 20;
  if (!isAtNodule && tools.linked.checked) prior.focus = transformToPrior(current.focus, prior);
  updatePriorOffset();
  redrawPanes();
  figure.dataset.aligned = "true";
}

function applyToolSettings() {
  if (view.plane !== tools.plane.value) {
    // The new plane passes through the pointer.
    if (current.pointer) centreOn(current.pointer);
    clearOverlays();
  }
  Object.assign(view, { plane: tools.plane.value, slab: tools.slab.checked, outlines: tools.outlines.checked });
  if (tools.preset.value) [view.level, view.window] = tools.preset.value.split(" ").map(Number);
  redrawPanes();
}

/** @param {number} factor */
function zoomView(factor) {
  view.widthMm = Math.max(15, Math.min(800, view.widthMm / factor));
  redrawPanes();
}

/** @param {Pane} pane @param {Point} point */
function setPointer(pane, point) {
  clearOverlays();
  if (pane.isReady) pane.pointer = pane.snapToVoxel(point);
  pane.showAttenuation(point);
  redrawPanes();
}

/** @param {Pane} pane @param {PointerEvent} downEvent */
function handleDrag(pane, downEvent) {
  const tool = downEvent.button === 2 ? "window" : drawButton && pane === current ? drawButton.value : tools.tool.value;
  const start = pane.screenToPatient(downEvent), { horizontal, vertical, sign } = pane.axes;
  let lastEvent = downEvent, hasMoved = false;
  if (tool !== "point" && tool !== "window") pane.polyline = [start];
  pane.canvas.setPointerCapture(downEvent.pointerId);
  pane.canvas.onpointermove = (event) => {
    hasMoved ||= Math.hypot(event.clientX - downEvent.clientX, event.clientY - downEvent.clientY) > 3;
    if (!hasMoved) return;
    const [deltaX, deltaY] = [event.clientX - lastEvent.clientX, event.clientY - lastEvent.clientY];
    lastEvent = event;
    if (tool === "window") {
      [view.window, view.level, tools.preset.value] = [Math.max(20, view.window + 4 * deltaX), view.level + 3 * deltaY, ""];
    } else if (tool === "point") {
      for (const { focus } of prior && tools.linked.checked ? [current, prior] : [pane]) {
        focus[horizontal] -= deltaX / pane.scale;
        focus[vertical] -= (sign * deltaY) / pane.scale;
      }
      updatePriorOffset();
    } else pane.polyline = [...(tool === "redraw" ? pane.polyline.slice(0, 600) : [start]), pane.screenToPatient(event)];
    redrawPanes();
  };
  pane.canvas.onpointerup = () => {
    pane.canvas.onpointermove = pane.canvas.onpointerup = null;
    if (tool === "point" && !hasMoved) setPointer(pane, start);
    if (tool !== drawButton?.value || !hasMoved || !pane.isReady) return;
    const form = /** @type {any} */ (drawButton?.form);
    form.elements.points.value = JSON.stringify(pane.polyline.map((point) => point.map((mm) => +mm.toFixed(2))));
    form.elements.plane.value = view.plane;
    form.requestSubmit(drawButton);
  };
}

/** @param {number} step */
function selectAdjacentNodule(step) {
  const card = cards.at((cards.findIndex((candidate) => Number(candidate.dataset.nodule) === selectedNumber) + step) % cards.length);
  selectNodule(card);
  card?.scrollIntoView({ block: "nearest" });
}

function fitScanToView() {
  const { horizontal, vertical, normal } = current.axes, { shape, spacing } = current.scan;
  view.widthMm = Math.max(shape[horizontal] * spacing[horizontal], shape[vertical] * spacing[vertical]);
  centreOn(Object.assign(getGridCentre(current.scan), { [normal]: current.focus[normal] }));
}

/** @type {Record<string, () => void>} */
const KEY_BINDINGS = {
  n: () => selectAdjacentNodule(1),
  p: () => selectAdjacentNodule(-1),
  a: () => queryElement('[aria-current="true"] [value="accept"]')?.click(),
  x: () => queryElement('[aria-current="true"] [value="reject"]')?.click(),
  o: () => tools.outlines.click(),
  m: () => tools.slab.click(),
  1: () => tools.plane[0].click(),
  2: () => tools.plane[1].click(),
  3: () => tools.plane[2].click(),
  0: fitScanToView,
  "+": () => zoomView(1.4),
  "-": () => zoomView(1 / 1.4),
  escape: () => ([drawButton, prompt.textContent] = [null, ""]),
};

/** @param {Pane} pane @param {KeyboardEvent} event */
function handlePaneKey(pane, event) {
  const move = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1], PageUp: [0, -10], PageDown: [0, 10] }[event.key];
  if (event.key === "Enter") queryElement("[data-needs-pointer]")?.click();
  if (!move) return;
  event.preventDefault();
  if (!event.shiftKey) return scrollToSlice(pane, pane.index - move[1]);
  const point = [...(pane.pointer ?? pane.focus)], { horizontal, vertical, sign } = pane.axes;
  point[horizontal] += move[0] * pane.scan.spacing[horizontal];
  point[vertical] += sign * move[1] * pane.scan.spacing[vertical];
  setPointer(pane, point);
}

function addEventListeners() {
  for (const canvas of viewer.querySelectorAll("canvas")) {
    /** @type {(type: string, handler: (pane: Pane, event: any) => void) => void} */
    const addPaneListener = (type, handler) => canvas.addEventListener(type, (event) => {
      const pane = canvas === current.canvas ? current : prior;
      if (pane) handler(pane, event);
    });
    addPaneListener("pointerdown", handleDrag);
    addPaneListener("keydown", handlePaneKey);
    addPaneListener("mousemove", (pane, event) => pane.showAttenuation(pane.screenToPatient(event)));
    addPaneListener("contextmenu", (_, event) => event.preventDefault());
    addPaneListener("wheel", (pane, event) => {
      event.preventDefault();
      if (event.ctrlKey) zoomView(event.deltaY < 0 ? 1.15 : 1 / 1.15);
      else scrollToSlice(pane, pane.index - Math.sign(event.deltaY));
    });
  }
  queryElement(".tools").addEventListener("change", (/** @type {Event} */ { target }) => (target === tools.prior ? loadPrior() : applyToolSettings()));
  pointerForm.elements.slice.addEventListener("input", () => scrollToSlice(current, Number(pointerForm.elements.slice.value)));
  addEventListener("resize", redrawPanes);
  addEventListener("keydown", (event) => {
    const isTyping = /** @type {Element} */ (event.target).matches("select, textarea, input:not([type=radio], [type=checkbox], [type=range])");
    if (!(isTyping || event.ctrlKey || event.metaKey || event.altKey || event.repeat)) KEY_BINDINGS[event.key.toLowerCase()]?.();
  });
  addEventListener("click", (event) => {
    const button = /** @type {Element} */ (event.target).closest("button");
    const { key, position, draw, show: showAttribute } = button?.dataset ?? {};
    if (key) KEY_BINDINGS[key]();
    if (position) centreOn(JSON.parse(position)), setPointer(current, JSON.parse(position));
    if (showAttribute !== undefined || draw) selectNodule(cards.find((card) => card.contains(button)), !draw || Number(button?.closest("section")?.dataset.nodule) !== selectedNumber);
    if (!draw) return;
    event.preventDefault();
    [drawButton, prompt.textContent] = [button, `${draw} Escape cancels.`];
  });
  // Each decision reloads the page, so the view state is saved and restored.
  addEventListener("pagehide", () => {
    const openIds = [...document.querySelectorAll("details[id][open]")].map(({ id }) => id);
    sessionStorage.setItem(studyUrl, JSON.stringify({ view, focus: current.focus, selectedNumber, prior: tools.prior?.value, openIds, scroll: scrollY }));
  });
}

current = await loadPane(queryElement('[data-pane="current"]'));
const matchNumber = Number(viewer.dataset.matchNodule);
const findCard = (/** @type {number} */ number) => cards.find((card) => Number(card.dataset.nodule) === number);
current.focus = getGridCentre(current.scan);
if (savedState && !matchNumber) {
  Object.assign(view, savedState.view);
  [tools.plane.value, tools.slab.checked, tools.outlines.checked] = [view.plane, view.slab, view.outlines];
  tools.preset.value = `${view.level} ${view.window}`;
  if (queryElement(`[name="prior"] [value="${savedState.prior}"]`)) tools.prior.value = savedState.prior;
  for (const id of savedState.openIds) document.getElementById(id)?.setAttribute("open", "");
  selectNodule(findCard(savedState.selectedNumber), false);
  centreOn(savedState.focus);
  window.scrollTo(0, savedState.scroll);
} else if (cards.length) selectNodule(findCard(matchNumber) ?? cards[0]);
else fitScanToView();
addEventListeners();
if (tools.prior) loadPrior().catch(() => (prompt.textContent ||= "The prior could not be aligned with this scan."));
