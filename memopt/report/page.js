// Draws the report. Charts are canvases and tables are paged, so a thousand layers cost little.
// Names come from the user's model, and only ever go into textContent.
"use strict";

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const [eager, ours] = data.sides;
const COLOURS = ["#0072b2", "#e69f00", "#56b4e9", "#009e73", "#cc79a7", "#9aa4b166"];
const PAGE_ROWS = 15;
const SNAP_PIXELS = 12;
const REACH_PIXELS = 32; // from a point of the curve, for a finger
const WIDE_COLUMNS = 4; // on a phone, a table with more shows each row as a block

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function bytes(count) {
  for (const [unit, size] of [["GiB", 2 ** 30], ["MiB", 2 ** 20], ["KiB", 2 ** 10]]) {
    if (count >= size) return `${(count / size).toFixed(unit === "GiB" ? 2 : 1)} ${unit}`;
  }
  return `${Math.round(count)} B`;
}

const largest = (values) => values.reduce((a, b) => Math.max(a, b), 0);
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

function moduleName(number) {
  const [path, type] = data.modules[number];
  return path ? `${path} (${type})` : data.model;
}

function legend(id, entries) {
  byId(id).replaceChildren(...entries.map(([name, colour]) => {
    const swatch = element("i");
    swatch.style.background = colour;
    return element("span", {}, swatch, name);
  }));
}

// Tables

function table({ header, rows, align }, format = String, heading = (name) => name) {
  function cell(tag, content, column) {
    const node = element(tag, { className: align[column] === ">" ? "number" : "" }, content);
    node.dataset.label = header[column];
    return node;
  }
  const head = element("tr", {}, ...header.map((name, n) => cell("th", heading(name, n), n)));
  const body = element("tbody");
  const more = element("button", { className: "more" });
  function extend() {
    const shown = body.rows.length;
    for (const row of rows.slice(shown, Math.max(PAGE_ROWS, 4 * shown))) {
      body.append(element("tr", {}, ...row.map((value, i) => cell("td", format(value), i))));
    }
    more.textContent = `Show more (${rows.length - body.rows.length} left)`;
    more.hidden = body.rows.length === rows.length;
  }
  more.onclick = extend;
  extend();
  const wordy = align.startsWith("<<");
  const className = wordy || header.length > WIDE_COLUMNS ? "wide" : "";
  return element("div", {}, element("table", { className }, element("thead", {}, head), body), more);
}

const MODULE_COLUMNS = [
  "Module", "Type", "parameters", "saved, eager", "saved, memopt", "at peak, eager", "at peak, memopt",
];
const order = { column: 5, descending: true };

function sumsByType(rows) {
  const groups = new Map();
  for (const row of rows) groups.set(row[1], [...groups.get(row[1]) ?? [], row.slice(2)]);
  return [...groups].map(([type, figures]) => [
    counted(figures.length, "module"),
    type,
    ...figures.reduce((sums, each) => sums.map((sum, n) => sum + each[n])),
  ]);
}

function showModules() {
  const filter = byId("filter").value.trim();
  const compare = new Intl.Collator("en", { numeric: true }).compare;
  const { column, descending } = order;
  const matching = data.modules
    .map(([path, ...rest]) => [path || `${data.model} (the whole model)`, ...rest])
    .filter(([path, type]) => `${path} ${type}`.toLowerCase().includes(filter.toLowerCase()));
  const rows = (byId("by-type").checked ? sumsByType(matching) : matching)
    .sort((a, b) => (descending ? -1 : 1) *
      (column < 2 ? compare(a[column], b[column]) : a[column] - b[column]));
  const headings = () => byId("modules").querySelectorAll("th");
  const sorter = (name, clicked) => element("button", {
    onclick() {
      order.descending = clicked === column ? !descending : clicked >= 2;
      order.column = clicked;
      showModules();
      headings()[clicked].firstChild.focus();
    },
  }, name);
  const format = (value) => (typeof value === "string" ? value : bytes(value));
  byId("modules").replaceChildren(table({ header: MODULE_COLUMNS, rows, align: "<<>>>>>" }, format, sorter));
  headings()[column].setAttribute("aria-sort", descending ? "descending" : "ascending");
  if (!rows.length) byId("modules").append(element("p", { role: "status" }, `No module matches "${filter}".`));
}

// The whole job

function wholeJob() {
  const { verdict, bars, parts, memory, caveats } = data.job;
  byId("verdict").append(...verdict.map((line, n) =>
    element("p", {}, data.job.fits && n === verdict.length - 1 ? element("code", {}, line) : line)));
  byId("caveats").append(...caveats.map((note) => element("li", {}, note)));
  byId("job").append(table(data.job.table));
  const total = (sizes) => sizes.reduce((a, b) => a + b, 0);
  const longest = largest([1, memory ?? 0, ...bars.map(([, sizes]) => total(sizes))]);
  const percent = (size) => `${(100 * size) / longest}%`;
  for (const [name, sizes, limited] of bars) {
    const bar = element("div", { className: "bar" }, ...sizes.map((size, n) => {
      const piece = element("i", { title: `${parts[n]}: ${bytes(size)}` });
      Object.assign(piece.style, { width: percent(size), background: COLOURS[n] });
      return piece;
    }));
    if (memory && limited) bar.appendChild(element("b", { title: bytes(memory) })).style.left = percent(memory);
    byId("bars").append(element("span", {}, name), bar);
  }
  const used = parts.map((name, n) => [name, COLOURS[n]]).filter((_, n) => bars.some((bar) => bar[1][n]));
  legend("parts", [...used, ...(memory ? [[`the limit, ${bytes(memory)}`, "var(--ink)"]] : [])]);
}

// Charts

const tickOfBytes = (count) => bytes(count).replace(/\.0+ /, " ");
const bytesAxis = (title, top) =>
  new Axis({ title, range: [0, 1.15 * Math.max(top, 8)], label: tickOfBytes, binary: true });
const stepAxis = (side) => new Axis({
  title: "operations, in the order that they run",
  range: [0, side.steps.length],
  label: (step) => (Number.isInteger(step) ? `${step}` : ""),
});

function markBackward(chart, side) {
  if (side.boundary >= side.steps.length || !chart.shows(side.boundary)) return;
  chart.rule(side.boundary, "faint");
  chart.label("backward \u2192", chart.x(side.boundary), chart.top - 4, "left", "faint");
}

function timeline(side, x) {
  const totals = side.steps.map((_, now) => side.curves.reduce((sum, each) => sum + each[now], 0));
  // Where many steps share a pixel it shows the highest, so that no peak is lost.
  function stepAt(chart, pixel) {
    let best = Math.min(totals.length - 1, Math.floor(chart.valueX(pixel)));
    const end = Math.min(totals.length, Math.floor(chart.valueX(pixel + 1)));
    for (let now = best; now < end; now++) if (totals[now] > totals[best]) best = now;
    return best;
  }
  const peak = side.peakStep + 0.5;
  return new Chart(side.name, {
    x,
    y: bytesAxis("memory", Math.max(eager.peak, ours.peak)),
    zoom: "x",
    count: totals.length,
    first: side.peakStep,
    place: (now) => [now + 0.5, totals[now]],
    pick: (chart, pixel) =>
      (Math.abs(chart.x(peak) - pixel) <= SNAP_PIXELS ? side.peakStep : stepAt(chart, pixel)),
    describe(now) {
      const [op, module, recomputed] = side.steps[now];
      const parts = data.categories.flatMap((name, category) =>
        side.curves[category][now] ? [`${name}: ${bytes(side.curves[category][now])}`] : []);
      const what = `step ${now}: ${op}${recomputed ? ", recomputed" : ""}`;
      const total = `total: ${bytes(totals[now])}${now === side.peakStep ? ", the peak" : ""}`;
      return [moduleName(module), what, total, ...parts];
    },
    paint(chart, pen) {
      for (let pixel = chart.left; pixel < chart.right; pixel++) {
        const now = stepAt(chart, pixel);
        let level = 0;
        side.curves.forEach((curve, category) => {
          const floor = chart.y(level);
          level += curve[now];
          pen.fillStyle = COLOURS[category];
          pen.fillRect(pixel, chart.y(level), 1, floor - chart.y(level));
        });
      }
    },
    annotate(chart) {
      markBackward(chart, side);
      if (chart.cursor !== null) chart.rule(chart.cursor + 0.5, "ink");
      if (!chart.shows(peak)) return;
      const [left, top] = [chart.x(peak), chart.y(side.peak)];
      const late = left > (chart.left + chart.right) / 2;
      chart.pen.fillStyle = themed("ink");
      chart.pen.fillRect(left - 2, top - 2, 4, 4);
      chart.label(`peak ${bytes(side.peak)}`, left + (late ? -6 : 6), top - 4, late ? "right" : "left");
    },
  });
}

function arena(x) {
  if (!data.arena.length) {
    byId("arena-caption").textContent = "This plan has no arena: PyTorch allocates each tensor.";
    byId("arena").remove();
    return;
  }
  // Under "packed" each buffer has a key of its own, so the module's type says more.
  const blocks = data.arena
    .map(([start, stop, offset, size, key, module]) =>
      ({ start, stop, offset, size, key, module, group: data.keyed ? key : data.modules[module][1] }))
    .sort((a, b) => a.start - b.start);
  const areas = new Map();
  for (const { group, size, start, stop } of blocks) {
    areas.set(group, (areas.get(group) ?? 0) + size * (stop - start));
  }
  const groups = [...areas.keys()].sort((a, b) => areas.get(b) - areas.get(a));
  const colours = new Map(groups.map((group, n) => [group, `hsl(${205 + 137.5 * n} 58% 58%)`]));
  legend("keys", [...colours].slice(0, 16));
  const height = largest(blocks.map((block) => block.offset + block.size));
  byId("arena-caption").textContent =
    `${blocks.length} tensors take turns in ${bytes(height)}. Each is drawn at its offset, for the ` +
    `steps that it lives, and coloured by ${data.keyed ? "sharing key" : "module type"}. Point at ` +
    "one to outline the others in its buffer. Those that never use its bytes fade.";

  const inOneBuffer = (a, b) => a.key === b.key && a.offset === b.offset;
  const shareBytes = (a, b) => a.offset < b.offset + b.size && b.offset < a.offset + a.size;
  const aliveAt = (now) => blocks.filter((block) => block.start <= now && now < block.stop);
  const [atPeak = blocks[0]] = aliveAt(ours.peakStep).sort((a, b) => b.size - a.size);
  function box(chart, { start, stop, offset, size }) {
    const [left, top] = [chart.x(start), chart.y(offset + size)];
    return [left, top, Math.max(0.5, chart.x(stop) - left), Math.max(0.5, chart.y(offset) - top)];
  }
  new Chart("arena", {
    x,
    y: bytesAxis("offset", height),
    zoom: "xy",
    count: blocks.length,
    first: blocks.indexOf(atPeak),
    place: (n) => [(blocks[n].start + blocks[n].stop) / 2, blocks[n].offset + blocks[n].size / 2],
    pick(chart, pixelX, pixelY) {
      const within = (slack) => blocks.findLastIndex((each) => {
        const [left, top, width, depth] = box(chart, each);
        const across = pixelX + slack >= left && pixelX - slack < left + width;
        return across && pixelY + slack >= top && pixelY - slack < top + depth;
      });
      return [0, 3].map(within).find((n) => n >= 0) ?? null;
    },
    beside(n, direction) {
      const distance = (block) => direction * (block.offset - blocks[n].offset);
      const others = aliveAt(Math.floor(this.place(n)[0])).filter((block) => distance(block) > 0);
      return blocks.indexOf(others.sort((a, b) => distance(a) - distance(b))[0] ?? blocks[n]);
    },
    describe(n) {
      const block = blocks[n];
      const [op, , recomputed] = ours.steps[block.start];
      const mates = blocks.filter((each) => inOneBuffer(each, block)).length;
      const sharers = blocks.filter((each) => shareBytes(each, block) && !inOneBuffer(each, block));
      return [
        moduleName(block.module),
        `${op}${recomputed ? ", recomputed" : ""}`,
        `${bytes(block.size)} at offset ${bytes(block.offset)}, key ${block.key}`,
        `steps ${block.start} to ${block.stop - 1}`,
        `${counted(mates - 1, "other tensor")} in its buffer, and ${sharers.length} more in its bytes`,
      ];
    },
    paint(chart, pen) {
      const chosen = blocks[chart.cursor];
      Object.assign(pen, { strokeStyle: themed("paper"), lineWidth: 0.5 });
      for (const block of blocks) {
        const rectangle = box(chart, block);
        pen.globalAlpha = !chosen || shareBytes(block, chosen) ? 1 : 0.25;
        pen.fillStyle = colours.get(block.group);
        pen.fillRect(...rectangle);
        if (rectangle[2] > 3 && rectangle[3] > 3) pen.strokeRect(...rectangle);
      }
      Object.assign(pen, { globalAlpha: 1, strokeStyle: themed("ink") });
      for (const block of chosen ? blocks.filter((each) => inOneBuffer(each, chosen)) : []) {
        pen.lineWidth = block === chosen ? 3 : 1.5;
        pen.strokeRect(...box(chart, block));
      }
    },
    annotate: (chart) => markBackward(chart, ours),
  });
}

function curve() {
  byId("curve-caption").textContent = data.curveCaption;
  if (!data.tradeoffs.length) {
    byId("curve").remove();
    return;
  }
  const timed = ours.seconds !== null;
  const scale = timed ? 1e3 * ours.seconds : 1;
  const time = (value) => (timed ? `${+value.toPrecision(3)} ms` : `${value.toFixed(2)}x`);
  const plans = data.tradeoffs.map(([size, ratio, chosen, argument]) =>
    ({ size, time: scale * ratio, name: chosen ? "this plan" : "", argument }));
  const points = [...plans];
  if (timed && eager.seconds !== null) {
    points.push({ size: eager.allocated ?? eager.peak, time: 1e3 * eager.seconds, name: "eager, measured" });
  } else if (data.slowdown) {
    points.push({ size: eager.peak, time: scale / data.slowdown, name: "eager" });
  }
  points.sort((a, b) => a.size - b.size);
  const rows = points.map((each) => [each.argument || "", each.name, bytes(each.size), time(each.time)]);
  byId("budgets").append(table({ header: ["Give optimize", "", "peak", "time"], rows, align: "<>>>" }));

  const [least, most] = [Math.max(1, points[0].size), Math.max(eager.peak, points.at(-1).size)];
  const title = "a step's peak memory";
  const wide = { title: `${title} (log scale)`, range: [least / 1.3, most * 1.3], log: true, binary: true };
  const pixels = (chart, point) => [chart.x(point.size), chart.y(point.time)];
  new Chart("curve", {
    x: most > 8 * least ? new Axis({ ...wide, label: tickOfBytes }) : bytesAxis(title, most),
    y: new Axis({
      title: timed ? "time of a step" : "time of a step, relative to this plan",
      range: [0, 1.2 * (largest(points.map((point) => point.time)) || 1)],
      label: time,
    }),
    count: points.length,
    first: Math.max(0, points.findIndex((point) => point.name === "this plan")),
    place: (n) => [points[n].size, points[n].time],
    pick(chart, left, top) {
      const away = points.map((point) => Math.hypot(chart.x(point.size) - left, chart.y(point.time) - top));
      const nearest = away.reduce((best, each, n) => (each < away[best] ? n : best), 0);
      return away[nearest] < REACH_PIXELS ? nearest : null;
    },
    describe(n) {
      const { argument, name, size } = points[n];
      const share = `${(size / eager.peak).toFixed(2)} of eager's predicted peak`;
      return [argument, name, `${bytes(size)}, ${time(points[n].time)}`, share].filter(Boolean);
    },
    paint(chart, pen) {
      pen.beginPath();
      plans.forEach((point) => pen.lineTo(...pixels(chart, point)));
      Object.assign(pen, { strokeStyle: COLOURS[0], lineWidth: 1.5 });
      pen.stroke();
      points.forEach((point, n) => {
        pen.beginPath();
        pen.arc(...pixels(chart, point), point.name ? 5.5 : 3.5, 0, 2 * Math.PI);
        pen.fillStyle = COLOURS[plans.includes(point) ? +Boolean(point.name) : 4];
        pen.fill();
        pen.strokeStyle = themed("ink");
        if (n === chart.cursor) pen.stroke();
      });
    },
    annotate(chart) {
      for (const point of points.filter((each) => each.name)) {
        const [left, top] = pixels(chart, point);
        [top + 19, top - 10, top + 32].some((y) => chart.label(point.name, left, y, "center"));
      }
      if (points.length > plans.length) return;
      chart.rule(eager.peak, "faint"); // its time is not known
      chart.label("eager", chart.x(eager.peak) - 4, chart.top + 10, "right");
    },
  });
}

wholeJob();
byId("notes").append(...data.notes.map((note) => element("li", {}, note)));
byId("summary").append(...data.summary.map((each) => table(each)));
byId("peaks").append(...data.sides.map((side) =>
  element("div", {}, element("p", {}, `${side.name}: ${side.peakPlace}`), table(side.atPeak))));
byId("decisions").append(data.decisions.rows.length ? table(data.decisions) : "Nothing that eager does not.");
byId("filter").oninput = byId("by-type").onchange = showModules;
showModules();
// After Back, the browser puts the controls' values back later than this script runs, with no event.
addEventListener("pageshow", () => setTimeout(showModules));

legend("categories", data.categories.map((name, n) => [name, COLOURS[n]]));
const ourSteps = stepAxis(ours);
timeline(eager, stepAxis(eager));
timeline(ours, ourSteps);
arena(ourSteps);
curve();
Chart.drawAll();
addEventListener("resize", Chart.drawAll);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", Chart.drawAll);
addEventListener("pointerdown", ({ target }) =>
  Chart.all.forEach((chart) => chart.canvas === target || chart.moveTo(null)));
