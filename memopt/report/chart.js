// A chart on a canvas, with a cursor that follows the pointer, a finger or the keys.
"use strict";

const DRAG_PIXELS = 6; // less is a click
const FONT_PIXELS = 11;
const JUMPS = 20; // with Shift, so many presses cross a chart

const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const themed = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);

// It has a `range`, a `title`, and a `label` for each tick. Ticks of bytes are `binary`.
class Axis {
  constructor(fields) {
    Object.assign(this, fields, { whole: fields.range });
  }

  share(value) {
    const [low, high, at] = [...this.range, value].map((each) => (this.log ? Math.log(each) : each));
    return (at - low) / (high - low);
  }

  value(share) {
    const [low, high] = this.range;
    return this.log ? low * (high / low) ** share : low + share * (high - low);
  }

  ticks(most) {
    const [low, high] = this.log ? this.range.map(Math.log2) : this.range;
    const rough = (high - low) / most;
    const decade = 10 ** Math.floor(Math.log10(rough));
    let gap = decade * [1, 2, 5, 10].find((factor) => factor * decade >= rough);
    if (this.binary) gap = this.log ? Math.ceil(rough) : 2 ** Math.ceil(Math.log2(rough));
    const found = [];
    for (let n = Math.ceil(low / gap); n * gap <= high; n++) found.push(+(n * gap).toPrecision(12));
    return this.log ? found.map((power) => 2 ** power) : found;
  }

  // As much of `length` as there is, around `middle`.
  show(middle, length) {
    const [low, high] = this.whole;
    const shown = Math.min(high - low, Math.max(2, length));
    const start = clamp(middle - shown / 2, low, high - shown);
    this.range = [start, start + shown];
  }

  get length() {
    return this.range[1] - this.range[0];
  }

  get zoomed() {
    return this.length < this.whole[1] - this.whole[0];
  }
}

// Its items are numbered from 0 to `count`, and the keys start at item `first`. `pick` finds the
// one at a pixel, `place` gives one's values on the axes, and `describe` its lines of text.
// `paint` draws inside the axes. Dragging narrows the axes that `zoom` names: "x" or "xy".
class Chart {
  static all = [];

  constructor(id, { x, y, ...behaviour }) {
    const canvas = document.getElementById(id);
    Object.assign(this, behaviour, { canvas, xAxis: x, yAxis: y, height: canvas.height, cursor: null });
    canvas.style.height = `${this.height}px`;
    canvas.onpointerdown = (event) => {
      this.pressed = [event.offsetX, event.offsetY];
      canvas.setPointerCapture(event.pointerId);
    };
    canvas.onpointermove = (event) => {
      if (this.pressed && this.zoom) this.draw(this.selection(event));
      else this.pointAt(event);
    };
    canvas.onpointerup = (event) => {
      if (this.zoom) this.narrow(this.selection(event));
      this.pressed = undefined;
      this.pointAt(event);
    };
    canvas.onpointercancel = () => {
      this.pressed = undefined;
      this.draw();
    };
    // A finger leaves as it lifts, so what it chose stays until the next touch.
    canvas.onpointerleave = (event) => event.pointerType === "touch" || this.moveTo(null);
    canvas.onfocus = () => canvas.matches(":focus-visible") && this.moveTo(this.cursor ?? this.first);
    canvas.onblur = () => this.moveTo(null);
    canvas.onkeydown = (event) => this.press(event);
    if (this.zoom) {
      this.reset = Object.assign(document.createElement("button"), { textContent: "Zoom out" });
      this.reset.onclick = canvas.ondblclick = () => this.zoomOut();
      canvas.after(this.reset);
    }
    Chart.all.push(this);
  }

  static drawAll() {
    Chart.all.forEach((chart) => chart.draw());
  }

  x(value) {
    return this.left + this.xAxis.share(value) * (this.right - this.left);
  }

  y(value) {
    return this.bottom - this.yAxis.share(value) * (this.bottom - this.top);
  }

  valueX(pixel) {
    return this.xAxis.value((pixel - this.left) / (this.right - this.left));
  }

  valueY(pixel) {
    return this.yAxis.value((this.bottom - pixel) / (this.bottom - this.top));
  }

  // The cursor

  pointAt({ offsetX: left, offsetY: top }) {
    const inside = left >= this.left && left < this.right && top >= this.top && top < this.bottom;
    this.moveTo(inside ? this.pick(this, left, top) : null, [left, top]);
  }

  moveTo(item, pixel) {
    const before = this.cursor;
    this.cursor = item;
    if (item !== before) this.draw();
    if (item === null) {
      if (Chart.all.every((chart) => chart.cursor === null)) document.getElementById("tip").hidden = true;
      return;
    }
    Chart.all.forEach((chart) => chart === this || chart.moveTo(null));
    const [x, y] = this.place(item);
    this.showTip(this.describe(item), pixel ?? [this.x(x), clamp(this.y(y), this.top, this.bottom)]);
  }

  showTip(lines, [left, top]) {
    const tip = document.getElementById("tip");
    const box = this.canvas.getBoundingClientRect();
    Object.assign(tip, { hidden: false, textContent: lines.join("\n") });
    tip.style.left = "0";
    const room = document.documentElement.clientWidth - tip.offsetWidth - 4;
    const below = box.top + top + 18 + tip.offsetHeight < innerHeight;
    tip.style.left = `${scrollX + clamp(box.left + left + 14, 4, room)}px`;
    tip.style.top = `${scrollY + box.top + top + (below ? 18 : -12 - tip.offsetHeight)}px`;
  }

  press(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const at = this.cursor ?? this.first;
    const stride = event.shiftKey ? Math.ceil(this.count / JUMPS) : 1;
    const zoomBy = (factor) => {
      if (this.zoom) this.xAxis.show(this.place(at)[0], this.xAxis.length * factor);
      return at;
    };
    const next = {
      ArrowLeft: () => at - stride,
      ArrowRight: () => at + stride,
      ArrowUp: this.beside && (() => this.beside(at, 1)),
      ArrowDown: this.beside && (() => this.beside(at, -1)),
      Home: () => 0,
      End: () => this.count - 1,
      p: () => this.first,
      "+": () => zoomBy(1 / 2),
      "=": () => zoomBy(1 / 2),
      "-": () => zoomBy(2),
    }[event.key];
    if (event.key === "Escape") {
      this.moveTo(null);
      this.zoomOut();
    }
    if (!next) return;
    event.preventDefault();
    const item = clamp(next(), 0, this.count - 1);
    [this.xAxis, this.yAxis].forEach((axis, n) => {
      const value = this.place(item)[n];
      if (axis.zoomed && (value < axis.range[0] || value > axis.range[1])) axis.show(value, axis.length);
    });
    Chart.drawAll(); // charts that share an axis follow
    this.moveTo(item);
  }

  // Zooming

  selection({ offsetX, offsetY }) {
    const [left, top] = this.pressed ?? [offsetX, offsetY];
    const upright = this.zoom === "xy" && Math.abs(offsetY - top) > DRAG_PIXELS;
    return { xs: [left, offsetX], ys: upright ? [top, offsetY] : null };
  }

  narrow({ xs, ys }) {
    const narrowTo = (axis, pixels, value) => {
      if (!pixels || Math.abs(pixels[0] - pixels[1]) <= DRAG_PIXELS) return;
      const [low, high] = pixels.map((pixel) => clamp(value(pixel), ...axis.whole)).sort((a, b) => a - b);
      if (high > low) axis.range = [Math.floor(low), Math.ceil(high)];
    };
    narrowTo(this.xAxis, xs, (pixel) => this.valueX(pixel));
    narrowTo(this.yAxis, ys, (pixel) => this.valueY(pixel));
    Chart.drawAll();
  }

  zoomOut() {
    for (const axis of [this.xAxis, this.yAxis]) axis.range = axis.whole;
    Chart.drawAll();
  }

  // Drawing

  draw(selection) {
    const { canvas, height, xAxis, yAxis } = this;
    const width = canvas.clientWidth;
    Object.assign(this, { left: 64, right: width - 8, top: 24, bottom: height - 36, labels: [] });
    Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    if (this.reset) this.reset.hidden = !(xAxis.zoomed || yAxis.zoomed);
    const pen = (this.pen = canvas.getContext("2d"));
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = `${FONT_PIXELS}px system-ui, sans-serif`;
    this.label(yAxis.title, 0, FONT_PIXELS, "left");
    this.label(xAxis.title, (this.left + this.right) / 2, height - 4, "center");
    for (const tick of yAxis.ticks(6)) {
      pen.fillStyle = themed("rule");
      pen.fillRect(this.left, Math.round(this.y(tick)), this.right - this.left, 1);
      this.label(yAxis.label(tick), this.left - 6, this.y(tick) + 4, "right", "faint");
    }
    for (const tick of xAxis.ticks(clamp(width / 90, 3, 8))) {
      pen.fillStyle = themed("faint");
      pen.fillRect(Math.round(this.x(tick)), this.bottom, 1, 4);
      this.label(xAxis.label(tick), this.x(tick), this.bottom + 16, "center", "faint");
    }
    pen.save();
    pen.rect(this.left, this.top, this.right - this.left, this.bottom - this.top);
    pen.clip();
    this.paint(this, pen);
    if (selection) {
      pen.fillStyle = "#8885";
      const [[left, right], [top, bottom]] = [selection.xs, selection.ys ?? [0, height]];
      pen.fillRect(left, top, right - left, bottom - top);
    }
    pen.restore();
    this.annotate(this);
  }

  // A line down the chart, at this value.
  rule(value, colour) {
    if (!this.shows(value)) return;
    this.pen.fillStyle = themed(colour);
    this.pen.fillRect(Math.round(this.x(value)), this.top, 1, this.bottom - this.top);
  }

  shows(value) {
    return value >= this.xAxis.range[0] && value <= this.xAxis.range[1];
  }

  // It is moved to stay on the canvas. Returns false, and draws nothing, if it would cover another.
  label(text, x, y, align, colour = "ink") {
    const { width } = this.pen.measureText(text);
    const start = x - width * { left: 0, center: 0.5, right: 1 }[align];
    const left = clamp(start, 0, this.canvas.clientWidth - width);
    const covers = (other) =>
      Math.abs(other.y - y) <= FONT_PIXELS && left < other.right + 4 && other.left < left + width + 4;
    if (this.labels.some(covers)) return false;
    this.labels.push({ text, left, right: left + width, y });
    Object.assign(this.pen, { fillStyle: themed(colour), strokeStyle: themed("paper"), lineWidth: 3 });
    this.pen.strokeText(text, left, y);
    this.pen.fillText(text, left, y);
    return true;
  }
}
