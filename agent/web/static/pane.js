// @ts-check
// Renders one scan on a canvas. Every position is [x, y, z] in patient millimetres.

/**
 * @typedef {number[]} Point
 * @typedef {{origin: Point, spacing: Point, shape: number[]}} Grid
 * @typedef {{number: number, label: string, colour: string, position: Point, mask: (Grid & {bits: string}) | null}} Nodule
 * @typedef {Grid & {key: string, series: number | null, images: number[], purged: boolean, nodules: Nodule[]}} Scan
 * @typedef {{plane: string, widthMm: number, level: number, window: number, slab: boolean, outlines: boolean}} View
 */

// For each plane: its horizontal, vertical and normal patient axes, the sign of the vertical axis on screen, and the left edge's orientation label.
/** @type {Record<string, {horizontal: number, vertical: number, normal: number, sign: number, leftLabel: string}>} */
export const PLANES = {
  axial: { horizontal: 0, vertical: 1, normal: 2, sign: 1, leftLabel: "R" },
  coronal: { horizontal: 0, vertical: 2, normal: 1, sign: -1, leftLabel: "R" },
  sagittal: { horizontal: 1, vertical: 2, normal: 0, sign: -1, leftLabel: "A" },
};
// Planes are fetched in blocks, because the request overhead exceeds the transfer time.
const PLANES_PER_BLOCK = 4;
const MAX_CACHED_BLOCKS = 50;
const MAX_PENDING_REQUESTS = 2;
const PADDING_VALUE = -32768;
const SLAB_MM = 10;
const OVERLAY_COLOUR = "#ffd54a";

/** @param {Grid} grid @param {Point} point */
export const getVoxelIndex = (grid, point) =>
  point.map((mm, axis) => Math.max(0, Math.min(grid.shape[axis] - 1, Math.round((mm - grid.origin[axis]) / grid.spacing[axis]))));
/** @param {Grid} grid @param {number[]} voxel */
export const getFlatOffset = (grid, [x, y, z]) => (z * grid.shape[1] + y) * grid.shape[0] + x;
/** @param {Grid} grid @param {number[]} voxel */
const getVoxelCentre = (grid, voxel) => voxel.map((index, axis) => grid.origin[axis] + index * grid.spacing[axis]);
/** @param {Grid} grid */
export const getGridCentre = (grid) => getVoxelCentre(grid, grid.shape.map((count) => (count - 1) / 2));

/** Fetch `url`, and reject a redirect: an expired session is redirected to the login page. @param {string} url */
export async function fetchData(url) {
  const response = await fetch(url);
  if (!response.ok || response.redirected) throw new Error(`GET ${url} failed: status=${response.status}, redirected=${response.redirected}`);
  return response;
}

export class Pane {
  /** @type {Point} The position at the centre of the canvas. */
  focus = [0, 0, 0];
  /** @type {Point | null} */
  pointer = null;
  /** @type {Point[]} The ruler, or the mask edit that is being drawn. */
  polyline = [];
  /** @type {Map<string, Int16Array | null>} Blocks by URL; null while the request is pending. */
  #blocks = new Map();
  /** @type {{view: View, index: number, url: string, hu: Int16Array} | null} The displayed slice, which may lag behind `focus`. */
  #displayed = null;
  #imageData = new ImageData(1, 1);
  #offscreenCanvas = new OffscreenCanvas(1, 1);
  #pendingCount = 0;
  #scrollDirection = 1;

  /** @param {HTMLElement} figure @param {Scan} scan @param {View} view */
  constructor(figure, scan, view) {
    this.figure = figure;
    this.scan = scan;
    this.view = view;
    this.canvas = /** @type {HTMLCanvasElement} */ (figure.querySelector("canvas"));
  }

  get axes() { return PLANES[this.view.plane]; }
  get index() { return getVoxelIndex(this.scan, this.focus)[this.axes.normal]; }
  get sliceCount() { return this.scan.shape[this.axes.normal]; }
  get scale() { return Math.min(this.canvas.clientWidth, this.canvas.clientHeight) / this.view.widthMm; }
  /** Whether the displayed slice is the selected one. Pointing is disabled until it is. */
  get isReady() { return this.#displayed?.index === this.index && this.#displayed.url === this.#getBlockUrl(this.index); }

  /** @param {number} index */
  setSliceIndex(index) {
    const { normal } = this.axes, clampedIndex = Math.max(0, Math.min(this.sliceCount - 1, index));
    this.#scrollDirection = Math.sign(clampedIndex - this.index) || this.#scrollDirection;
    this.focus[normal] = this.scan.origin[normal] + clampedIndex * this.scan.spacing[normal];
  }

  /** @param {{clientX: number, clientY: number}} event */
  screenToPatient({ clientX, clientY }) {
    const { horizontal, vertical, sign } = this.axes, bounds = this.canvas.getBoundingClientRect();
    const point = getVoxelCentre(this.scan, getVoxelIndex(this.scan, this.focus));
    point[horizontal] = this.focus[horizontal] + (clientX - bounds.left - bounds.width / 2) / this.scale;
    point[vertical] = this.focus[vertical] + (sign * (clientY - bounds.top - bounds.height / 2)) / this.scale;
    return point;
  }

  /** Return the centre of the voxel that contains `point`. @param {Point} point */
  snapToVoxel(point) { return getVoxelCentre(this.scan, getVoxelIndex(this.scan, point)); }

  /** @param {Point} point */
  showAttenuation(point) {
    const { horizontal, vertical } = this.axes, voxel = getVoxelIndex(this.scan, point);
    const hu = this.isReady ? this.#displayed?.hu[voxel[vertical] * this.scan.shape[horizontal] + voxel[horizontal]] : PADDING_VALUE;
    /** @type {HTMLOutputElement} */ (this.figure.querySelector("output")).value = hu === PADDING_VALUE ? "" : `${hu} HU`;
  }

  /** @param {number} index */
  #getBlockUrl(index) {
    const query = new URLSearchParams({ key: this.scan.key, slab: `${this.view.slab ? SLAB_MM : 0}`, count: `${PLANES_PER_BLOCK}` });
    return `/studies/${this.figure.dataset.scan}/planes/${this.view.plane}/${index - (index % PLANES_PER_BLOCK)}?${query}`;
  }

  /** Fetch the current block, then prefetch in the scroll direction. The request limit keeps a jump from being queued. */
  #fetchBlocks() {
    const nearbyIndexes = [0, 1, 2].map((step) => this.index + step * PLANES_PER_BLOCK * this.#scrollDirection);
    for (const url of nearbyIndexes.filter((index) => index >= 0 && index < this.sliceCount).map((index) => this.#getBlockUrl(index))) {
      if (this.#blocks.has(url) || this.#pendingCount >= MAX_PENDING_REQUESTS) continue;
      this.#blocks.set(url, null);
      this.#pendingCount++;
      fetchData(url).then((response) => response.arrayBuffer()).then(
        (bytes) => {
          this.#pendingCount--;
          this.#blocks.set(url, new Int16Array(bytes));
          for (const staleUrl of [...this.#blocks.keys()].slice(0, -MAX_CACHED_BLOCKS)) this.#blocks.delete(staleUrl);
          if (this.isReady) this.#fetchBlocks();
          else this.draw();
        },
        () => {
          this.#pendingCount--;
          this.#blocks.delete(url);
          this.#setCaption("The images could not be loaded. Reload the page.");
        },
      );
    }
  }

  /** @param {string} text */
  #setCaption(text) { /** @type {HTMLElement} */ (this.figure.querySelector("figcaption")).textContent = text; }

  /** @param {Point} point @returns {[number, number]} */
  #patientToScreen(point) {
    const { horizontal, vertical, sign } = this.axes;
    return [
      this.canvas.clientWidth / 2 + (point[horizontal] - this.focus[horizontal]) * this.scale,
      this.canvas.clientHeight / 2 + sign * (point[vertical] - this.focus[vertical]) * this.scale,
    ];
  }

  draw() {
    this.#fetchBlocks();
    const url = this.#getBlockUrl(this.index), size = this.scan.shape[this.axes.horizontal] * this.scan.shape[this.axes.vertical];
    const hu = this.#blocks.get(url)?.subarray((this.index % PLANES_PER_BLOCK) * size).subarray(0, size);
    if (hu) this.#displayed = { view: { ...this.view }, index: this.index, url, hu };
    this.figure.setAttribute("aria-busy", `${!hu}`);
    if (this.#displayed?.view.plane !== this.view.plane) return;
    const { canvas, scan } = this, { index, view } = this.#displayed, { horizontal, vertical, sign, leftLabel } = this.axes;
    const [width, height] = [canvas.clientWidth, canvas.clientHeight].map((size) => Math.round(size * devicePixelRatio));
    if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
    const context = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d", { alpha: false }));
    context.reset();
    context.scale(devicePixelRatio, devicePixelRatio);
    context.save();
    context.translate(...this.#patientToScreen(scan.origin));
    context.scale(scan.spacing[horizontal] * this.scale, sign * scan.spacing[vertical] * this.scale);
    context.drawImage(this.#applyWindow(this.#displayed.hu), -0.5, -0.5);
    context.restore();
    Object.assign(context, { font: "bold 14px system-ui", lineWidth: 1.5 });
    if (this.view.outlines) for (const nodule of scan.nodules) this.#drawContour(context, nodule, index);
    this.#drawOverlay(context);
    Object.assign(context, { strokeStyle: "#000", lineWidth: 3 }).strokeText(leftLabel, 6, canvas.clientHeight / 2);
    context.fillText(leftLabel, 6, canvas.clientHeight / 2);
    const instanceNumber = view.plane === "axial" && scan.images[index];
    const sliceLabel = instanceNumber ? `${scan.series === null ? "" : `series ${scan.series}, `}image ${instanceNumber}` : `${view.plane} ${index + 1}`;
    const notes = [view.slab && `MIP ${SLAB_MM} mm`, scan.purged && "purged: only the patches are kept"];
    this.#setCaption([this.figure.dataset.day, sliceLabel, ...notes].filter(Boolean).join(" · "));
    this.figure.dataset.index = `${index}`;
  }

  /** @param {Int16Array} hu */
  #applyWindow(hu) {
    const { horizontal, vertical } = this.axes, { level, window } = this.view;
    const size = { width: this.scan.shape[horizontal], height: this.scan.shape[vertical] };
    if (this.#imageData.width !== size.width || this.#imageData.height !== size.height) {
      this.#imageData = new ImageData(size.width, size.height);
      Object.assign(this.#offscreenCanvas, size);
    }
    const imageData = this.#imageData, gain = 255 / window, black = level - window / 2;
    const pixels = new Uint32Array(imageData.data.buffer);
    for (let offset = 0; offset < hu.length; offset++) {
      const grey = Math.max(0, Math.min(255, (hu[offset] - black) * gain)) | 0;
      pixels[offset] = 0xff000000 | (grey * 0x010101);
    }
    this.#offscreenCanvas.getContext("2d", { alpha: false })?.putImageData(imageData, 0, 0);
    return this.#offscreenCanvas;
  }

  /** Draw a nodule's contour along its voxel edges, as stored in the SEG. @param {CanvasRenderingContext2D} context @param {Nodule} nodule @param {number} index */
  #drawContour(context, { mask, position, colour, label }, index) {
    const { horizontal, vertical, normal, sign } = this.axes;
    const depth = this.scan.origin[normal] + index * this.scan.spacing[normal];
    context.strokeStyle = context.fillStyle = colour;
    context.beginPath();
    let labelAnchor = null;
    if (mask) {
      const bits = atob(mask.bits), maskSlice = Math.round((depth - mask.origin[normal]) / mask.spacing[normal]);
      const toVoxel = (/** @type {number} */ column, /** @type {number} */ row) => Object.assign([maskSlice, maskSlice, maskSlice], { [horizontal]: column, [vertical]: row });
      const isInMask = (/** @type {number[]} */ voxelIndex) =>
        voxelIndex.every((value, axis) => value >= 0 && value < mask.shape[axis]) && (bits.charCodeAt(getFlatOffset(mask, voxelIndex) >> 3) >> (getFlatOffset(mask, voxelIndex) & 7)) & 1;
      const toScreen = (/** @type {number} */ column, /** @type {number} */ row) => this.#patientToScreen(getVoxelCentre(mask, toVoxel(column, row)));
      for (let row = 0; maskSlice >= 0 && maskSlice < mask.shape[normal] && row < mask.shape[vertical]; row++) {
        for (let column = 0; column < mask.shape[horizontal]; column++) {
          if (!isInMask(toVoxel(column, row))) continue;
          for (const [columnStep, rowStep] of [[1, 0], [-1, 0], [0, 1], [0, -1]]) {
            if (isInMask(toVoxel(column + columnStep, row + rowStep))) continue;
            context.moveTo(...toScreen(column + (columnStep - rowStep) / 2, row + (rowStep - columnStep) / 2));
            context.lineTo(...toScreen(column + (columnStep + rowStep) / 2, row + (rowStep + columnStep) / 2));
            labelAnchor = toScreen(mask.shape[horizontal], sign > 0 ? 0 : mask.shape[vertical]);
          }
        }
      }
    } else if (getVoxelIndex(this.scan, position)[normal] === index) {
      const [x, y] = this.#patientToScreen(position), radius = 6 * this.scale;
      context.setLineDash([4, 4]);
      context.arc(x, y, radius, 0, 2 * Math.PI);
      labelAnchor = [x + radius, y - radius];
    }
    context.stroke();
    context.setLineDash([]);
    if (labelAnchor) context.fillText(label, labelAnchor[0] + 2, labelAnchor[1] - 2);
  }

  /** @param {CanvasRenderingContext2D} context */
  #drawOverlay(context) {
    context.strokeStyle = context.fillStyle = OVERLAY_COLOUR;
    context.beginPath();
    if (this.pointer) context.arc(...this.#patientToScreen(this.pointer), 11, 0, 2 * Math.PI);
    this.polyline.forEach((point, index) => context[index ? "lineTo" : "moveTo"](...this.#patientToScreen(point)));
    context.stroke();
    const [start, end] = this.polyline;
    this.figure.dataset.ruler = this.polyline.length === 2 ? `${Math.hypot(...start.map((mm, axis) => mm - end[axis])).toFixed(1)} mm` : "";
    if (end) context.fillText(this.figure.dataset.ruler, this.#patientToScreen(end)[0] + 8, this.#patientToScreen(end)[1] - 8);
  }
}
