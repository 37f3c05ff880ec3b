// Shows the figures that page/__init__.py has counted. A "level" is an index of data.thresholds, and every list of
// counts has one for each level. Names reach the page only as text nodes and attribute values, never as markup.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);

const TYPE_NAMES = { bbox: data.isOriented ? "Oriented boxes" : "Boxes", segm: "Masks", keypoints: "Keypoints" };
const KINDS = {
  correct: { name: "Correct" },
  missed: { name: "Missed", hint: "An object with no correct detection" },
  wrong_class: { name: "Wrong class", hint: "On an object of another class" },
  badly_placed: { name: "Badly placed", hint: "The right class, but an overlap of 0.1 to 0.5" },
  duplicate: { name: "Duplicate", hint: "On an object that is already found" },
  background: { name: "Background", hint: "On no object, or on one that has no label" },
};
const ERRORS = Object.keys(KINDS).filter((kind) => kind !== "correct");
const AP_NAMES = {
  all: ["AP", "overlaps of 0.5 to 0.95"],
  at50: ["AP50", "loosely placed"],
  at75: ["AP75", "tightly placed"],
  small: ["AP small", "up to 32 × 32 pixels"],
  medium: ["AP medium", "up to 96 × 96 pixels"],
  large: ["AP large", "from 96 × 96 pixels"],
};
const CURVE_COLOURS = ["#2f7ded", "#e8710a", "#12a594", "#d6409f", "#8e6cef", "#a38b00"];
const PLOT = { left: 46, top: 8, width: 342, height: 240 };
const MAX_NARROW_MATRIX = 6; // rows

const state = {
  type: "bbox",
  level: data.bestLevel,
  chosenClass: null,
  sortColumn: 2,
  isDescending: false,
  hiddenKinds: new Set(),
};

// Elements and numbers

const byId = (id) => document.getElementById(id);
const figures = () => data.types[state.type];
const overlapName = () => (state.type === "keypoints" ? "OKS" : "IoU");
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const ratio = (part, whole) => (whole ? part / whole : null);
const decimal = (number) => (number === null ? "–" : number.toFixed(3));
const whole = new Intl.NumberFormat("en").format;
const counted = (count, noun, plural = `${noun}s`) => `${whole(count)} ${count === 1 ? noun : plural}`;

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS(byId("curves").namespaceURI, tag), attributes, children);
}

function button(label, onClick) {
  const element = html("button", { type: "button" }, label);
  element.addEventListener("click", onClick);
  return element;
}

function nameBox(name, extraClass = "") {
  return html("div", { class: `name ${extraClass}`, title: name }, name);
}

function bar(share) {
  const element = html("div", { class: "bar" });
  element.style.width = `${100 * share}%`;
  return element;
}

/** Returns the count of each kind at the threshold, for the data set or for one image. */
function countsOf({ objects, counts }) {
  const byKind = Object.fromEntries(Object.entries(counts).map(([kind, levels]) => [kind, levels[state.level]]));
  const detections = sum(Object.values(byKind));
  return { ...byKind, objects, detections, missed: objects - byKind.correct, wrong: detections - byKind.correct };
}

// The header and the controls

function showHeader() {
  document.title = byId("title").textContent = `${data.model} on ${data.data}`;
  const notes = [
    [data.leftOut, "could not be read, and did not count."],
    [data.trainedOn, "that the model was trained on did not count."],
    [data.atLimit, "filled the model's limit on detections, so objects there may be missed for that reason alone."],
  ];
  for (const [count, text] of notes) {
    if (count) byId("notes").append(html("li", {}, `${counted(count, "image")} ${text}`));
  }
}

function addControls() {
  for (const type of Object.keys(data.types)) {
    const tab = button(TYPE_NAMES[type], () => chooseType(type));
    tab.dataset.type = type;
    byId("types").append(tab);
  }
  byId("threshold").addEventListener("input", (event) => {
    chooseLevel(data.thresholds.indexOf(Math.round(100 * event.target.value) / 100));
  });
  byId("best").addEventListener("click", () => chooseLevel(data.bestLevel));
  for (const [kind, { name }] of Object.entries(KINDS)) {
    const box = html("input", { type: "checkbox", checked: "" });
    box.addEventListener("change", () => {
      if (box.checked) state.hiddenKinds.delete(kind);
      else state.hiddenKinds.add(kind);
      updateImages();
    });
    byId("legend").append(html("label", { class: kind }, box, html("span", { class: "swatch" }), name));
  }
}

function chooseType(type) {
  state.type = type;
  state.chosenClass = null;
  for (const tab of byId("types").children) tab.setAttribute("aria-pressed", tab.dataset.type === type);
  document.querySelector(".overlap").textContent = overlapName();
  byId("subtitle").textContent = [
    counted(data.imageCount, "image"),
    counted(figures().objects, "object"),
    counted(figures().classCount, "class", "classes"),
  ].join(" · ");
  showAps();
  showClasses();
  showImages();
  chooseLevel(state.level);
}

function chooseLevel(level) {
  state.level = level;
  byId("threshold").value = data.thresholds[level];
  byId("threshold-value").textContent = decimal(data.thresholds[level]);
  byId("best").setAttribute("aria-pressed", level === data.bestLevel);
  showErrors();
  showCurves();
  updateClasses();
  showMatrix();
  updateImages();
}

// APs and errors

function showAps() {
  const tiles = Object.entries(AP_NAMES).map(([key, [name, hint]]) => {
    const value = html("dd", { class: "value", id: `ap-${key}` }, decimal(figures().aps[key]));
    return html("div", {}, html("dt", {}, name), value, html("dd", { class: "hint" }, hint));
  });
  byId("aps").replaceChildren(...tiles);
}

function showAttributes() {
  const makeRow = ([name, score]) => html("tr", {}, html("th", {}, nameBox(name)), html("td", {}, score));
  const rows = data.attributes.map(makeRow);
  byId("attributes").tBodies[0].replaceChildren(...rows);
  byId("attributes-section").hidden = rows.length === 0;
}

function showErrors() {
  const counts = countsOf(figures());
  byId("precision").textContent = decimal(ratio(counts.correct, counts.detections));
  byId("recall").textContent = decimal(ratio(counts.correct, counts.objects));
  byId("f1").textContent = decimal(ratio(2 * counts.correct, counts.detections + counts.objects));
  byId("errors-summary").replaceChildren(
    html("b", { id: "count-correct" }, whole(counts.correct)),
    ` of ${counted(counts.objects, "object")} found, with ${counted(counts.wrong, "false detection")}, `,
    `at an ${overlapName()} of 0.5.`,
  );
  const largest = Math.max(1, ...ERRORS.map((kind) => counts[kind]));
  const rows = ERRORS.map((kind) =>
    html(
      "tr",
      { class: kind },
      html("th", { scope: "row" }, KINDS[kind].name, html("div", { class: "hint" }, KINDS[kind].hint)),
      html("td", { class: "count", id: `count-${kind}` }, whole(counts[kind])),
      html("td", {}, bar(counts[kind] / largest)),
    ),
  );
  byId("errors").tBodies[0].replaceChildren(...rows);
}

// Precision against recall

const plotX = (recall) => PLOT.left + recall * PLOT.width;
const plotY = (precision) => PLOT.top + (1 - precision) * PLOT.height;
const precisionOf = (item) => ratio(item.correct[state.level], item.detections[state.level]);
const recallOf = (item) => ratio(item.correct[state.level], item.objects);

function makeAxes() {
  const parts = [0, 0.2, 0.4, 0.6, 0.8, 1].flatMap((tick) => [
    svg("line", { x1: plotX(tick), x2: plotX(tick), y1: plotY(0), y2: plotY(1) }),
    svg("line", { x1: plotX(0), x2: plotX(1), y1: plotY(tick), y2: plotY(tick) }),
    svg("text", { x: plotX(tick), y: plotY(0) + 17 }, tick),
    svg("text", { x: plotX(0) - 15, y: plotY(tick) + 4 }, tick),
  ]);
  return [
    ...parts,
    svg("text", { x: plotX(0.5), y: plotY(0) + 36 }, "Recall"),
    svg("text", { transform: `translate(11 ${plotY(0.5)}) rotate(-90)` }, "Precision"),
  ];
}

function showCurves() {
  const withObjects = figures().classes.filter((item) => item.objects);
  const plotted = state.chosenClass ? [state.chosenClass] : withObjects.slice(0, CURVE_COLOURS.length);
  byId("curves").replaceChildren(...makeAxes());
  byId("curve-names").replaceChildren();
  if (withObjects.length > 1) addCurve("Mean of classes", figures().curve, "var(--muted)");
  plotted.forEach((item, index) => {
    const group = addCurve(item.name, item.curve, CURVE_COLOURS[index]);
    if (precisionOf(item) !== null) {
      group.append(svg("circle", { cx: plotX(recallOf(item)), cy: plotY(precisionOf(item)), r: 5 }));
    }
  });
  if (!state.chosenClass && plotted.length < withObjects.length) {
    byId("curve-names").append(html("li", { class: "hint" }, `The ${plotted.length} with the lowest AP`));
  }
}

/** Draws precisions in thousandths, at recalls from 0 to 1. */
function addCurve(name, curve, colour) {
  const points = curve.map((precision, index) => [plotX(index / (curve.length - 1)), plotY(precision / 1000)]);
  const group = svg("g", {}, svg("polyline", { points: points.join(" ") }));
  const entry = html("li", {}, html("span", { class: "swatch" }), nameBox(name));
  for (const element of [group, entry]) element.style.setProperty("--kind", colour);
  byId("curves").append(group);
  byId("curve-names").append(entry);
  return group;
}

// The table of classes

const COLUMNS = [
  { heading: "Class", value: (item) => item.name },
  { heading: "Objects", value: (item) => item.objects, format: whole },
  { heading: "AP", value: (item) => item.ap, format: decimal, hasBar: true },
  { heading: "AP50", value: (item) => item.ap50, format: decimal },
  { heading: "Precision", value: precisionOf, format: decimal, followsSlider: true },
  { heading: "Recall", value: recallOf, format: decimal, followsSlider: true },
  { heading: "Best threshold", value: (item) => item.bestThreshold, format: decimal },
];
let sliderCells = [];

function sortedClasses() {
  const { value } = COLUMNS[state.sortColumn];
  const direction = state.isDescending ? -1 : 1;
  return [...figures().classes].sort((first, second) => {
    const [a, b] = [value(first), value(second)];
    if (a === null || b === null) return (a === null) - (b === null);
    return direction * (typeof a === "string" ? a.localeCompare(b) : a - b);
  });
}

function showClasses() {
  const { classes, classCount } = figures();
  const limit = classes.length < classCount ? `The ${whole(classes.length)} with the lowest AP. ` : "";
  byId("classes-summary").textContent = `${limit}Click a heading to sort, or a class to plot it alone.`;
  const headings = COLUMNS.map(({ heading }, index) => {
    const sort = () => {
      state.isDescending = state.sortColumn === index && !state.isDescending;
      state.sortColumn = index;
      showClasses();
      updateClasses();
    };
    const cell = html("th", { scope: "col" }, button(heading, sort));
    if (index === state.sortColumn) cell.setAttribute("aria-sort", state.isDescending ? "descending" : "ascending");
    return cell;
  });
  sliderCells = [];
  byId("classes").tHead.rows[0].replaceChildren(...headings);
  byId("classes").tBodies[0].replaceChildren(...sortedClasses().map(makeClassRow));
}

function makeClassRow(item) {
  const name = button(nameBox(item.name), () => {
    state.chosenClass = state.chosenClass === item ? null : item;
    byId("classes").querySelector("[aria-pressed=true]")?.setAttribute("aria-pressed", false);
    name.setAttribute("aria-pressed", state.chosenClass === item);
    showCurves();
  });
  name.disabled = !item.objects;
  name.setAttribute("aria-pressed", state.chosenClass === item);
  const cells = COLUMNS.slice(1).map((column) => {
    const cell = html("td", {}, column.format(column.value(item)));
    if (column.hasBar) cell.prepend(html("div", { class: "track" }, bar(column.value(item) ?? 0)));
    if (column.followsSlider) sliderCells.push({ cell, column, item });
    return cell;
  });
  return html("tr", {}, html("th", { scope: "row" }, name), ...cells);
}

function updateClasses() {
  for (const { cell, column, item } of sliderCells) cell.textContent = column.format(column.value(item));
}

// The confusion matrix

function showMatrix() {
  const { names, otherClasses, cells } = figures().matrix;
  const others = otherClasses ? [counted(otherClasses, "other")] : [];
  const rowNames = [...names, ...others, "no object"];
  const columnNames = [...names, ...others, "not detected"];
  const last = cells.length - 1;
  const heading = (name, index, scope) => html("th", { scope }, nameBox(name, index < names.length ? "" : "special"));

  const rows = cells.map((row, labelled) => {
    const counts = row.map((levels) => levels[state.level]);
    const total = sum(counts);
    const rowCells = counts.map((count, detected) => {
      const cell = html("td", { title: `${rowNames[labelled]} → ${columnNames[detected]}` }, count ? whole(count) : "");
      if (labelled === detected) cell.className = labelled < names.length ? "diagonal" : "mixed";
      if (count) cell.style.setProperty("--share", `${10 + (60 * count) / total}%`);
      return cell;
    });
    return html("tr", {}, heading(rowNames[labelled], labelled, "row"), ...rowCells);
  });
  const isMany = last >= MAX_NARROW_MATRIX;
  byId("matrix").classList.toggle("many", isMany);
  for (const id of ["classes-section", "matrix-section"]) byId(id).classList.toggle("wide", isMany);
  const columnHeadings = columnNames.map((name, index) => heading(name, index, "col"));
  byId("matrix").tHead.replaceChildren(html("tr", {}, html("th"), ...columnHeadings));
  byId("matrix").tBodies[0].replaceChildren(...rows);
  const limit = otherClasses ? ` The ${names.length} most confused classes are named.` : "";
  byId("matrix-summary").textContent = `Rows are the labels, and columns what was detected.${limit}`;
}

// The worst images

let cards = [];

function showImages() {
  byId("images-summary").textContent = data.images.length
    ? "By the errors of their boxes at the best threshold. Point at a mark to name it, or click a picture to enlarge it."
    : "No image has an error in its boxes at the best threshold.";
  byId("legend").hidden = !data.images.length;
  cards = data.images.map(makeCard);
  byId("images").replaceChildren(...cards.map((card) => card.figure));
}

function makeCard(image) {
  const { view } = image;
  const result = image.types[state.type];
  const [width, height] = [view.width * view.zoom, view.height * view.zoom];
  const aspectRatio = Math.min(Math.max(width / height, 1), 2); // a picture of another shape gets margins
  const fontSize = Math.max(width, aspectRatio * height) / 30;
  // Errors are drawn last, so that they lie on top.
  const ordered = [...result.marks].sort((a, b) => (b.kind === "correct") - (a.kind === "correct"));
  const marks = ordered.map((mark) => ({ mark, element: makeMark(mark, result.names[mark.class], fontSize, width) }));
  const layer = svg("g", { "font-size": fontSize }, ...marks.map(({ element }) => element));
  const photo = svg("image", { href: image.picture, width, height, preserveAspectRatio: "none" });
  const viewBox = `0 0 ${width} ${height}`;
  const picture = svg("svg", { viewBox, role: "img", "aria-label": image.name }, photo, layer);
  picture.style.aspectRatio = aspectRatio;

  const tally = html("div", { class: "tally" });
  const caption = html("figcaption", {}, html("div", { class: "file" }, image.name), tally);
  for (const note of describeLimits(image, result)) caption.append(html("div", { class: "hint" }, note));
  const figure = html("figure", {}, picture, caption);
  picture.addEventListener("click", () => {
    layer.setAttribute("font-size", figure.classList.toggle("enlarged") ? fontSize / 2 : fontSize);
    figure.scrollIntoView({ block: "nearest" });
  });
  return { figure, marks, tally, result };
}

function makeMark(mark, className, fontSize, pictureWidth) {
  const score = mark.kind === "missed" ? "" : ` ${mark.score.toFixed(2)}`;
  const [x = 0, y = 0] = (mark.path.match(/-?[\d.]+/g) ?? []).map(Number); // the outline's first point
  const anchor = x > 0.7 * pictureWidth ? "end" : "start";
  const position = { x: Math.max(x, 0), y: Math.max(y, fontSize), dy: "-0.2em", "text-anchor": anchor };
  return svg(
    "g",
    { class: `mark ${mark.kind}` },
    svg("title", {}, `${KINDS[mark.kind].name}: ${className}${score}`),
    svg("path", { d: mark.path, class: "shadow" }),
    svg("path", { d: mark.path }),
    svg("text", position, `${className}${score}`),
  );
}

function describeLimits({ view, size: [height, width] }, { unmarked }) {
  const notes = [];
  if (view.width < width || view.height < height) {
    const part = `${whole(view.width)} × ${whole(view.height)} pixels at x ${whole(view.left)}, y ${whole(view.top)}`;
    notes.push(`Shows ${part}. The counts are for all ${whole(width)} × ${whole(height)}.`);
  }
  if (unmarked) notes.push(`Too crowded to mark in full: ${whole(unmarked)} objects and detections are only counted.`);
  return notes;
}

function updateImages() {
  for (const { marks, tally, result } of cards) {
    for (const { mark, element } of marks) {
      // A detection shows while it reaches the threshold, and an object is missed once its detection does not.
      const reaches = state.level < mark.reached;
      const isShown = (mark.kind === "missed" ? !reaches : reaches) && !state.hiddenKinds.has(mark.kind);
      element.toggleAttribute("hidden", !isShown);
    }
    const { missed, wrong, correct } = countsOf(result);
    tally.textContent = `${whole(missed)} missed, ${whole(wrong)} false, ${whole(correct)} correct`;
  }
}

showHeader();
showAttributes();
addControls();
chooseType("bbox");
