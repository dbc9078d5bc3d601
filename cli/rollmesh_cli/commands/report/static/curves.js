// One chart. Each series is [name, [[step, value], …]], and the legend follows the pointer.
function curve(title, allSeries) {
  const series = allSeries.filter(([, points]) => points.length);
  const legend = html("div", { class: "legend" });
  const card = html("div", { class: "card" }, html("h3", {}, title), legend);
  if (!series.length) return fill(card, {}, [html("p", { class: "quiet" }, "No values yet.")]);

  const [width, height, left, bottom] = [280, 140, 44, 120];
  const all = series.flatMap(([, points]) => points);
  const lastStep = most(all.map(([step]) => step));
  const values = all.map(([, value]) => value);
  const low = Math.min(0, least(values));
  const high = most(values) > low ? most(values) : low + 1;
  const x = scale(0, lastStep, left, width - 10);
  const y = scale(low, high, bottom, 8);

  const chart = svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": title });
  for (const value of ticks(low, high, 4)) {
    chart.append(
      svg("line", { x1: left, x2: width - 10, y1: y(value), y2: y(value) }),
      svg("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, figure(value)),
    );
  }
  for (const step of ticks(0, lastStep, 5, 1)) {
    chart.append(svg("text", { x: x(step), y: height - 4, "text-anchor": "middle" }, String(step)));
  }
  series.forEach(([, points], index) => {
    const style = `c${index % 4}`;
    const path = points.map(([step, value]) => `${x(step).toFixed(1)},${y(value).toFixed(1)}`);
    chart.append(svg("path", { class: style, d: `M${path.join("L")}` }));
    for (const [step, value] of points.length <= 12 ? points : []) {
      chart.append(svg("circle", { class: style, cx: x(step), cy: y(value), r: 2.5 }));
    }
  });

  const cursor = svg("line", { class: "cursor", y1: 8, y2: bottom });
  function show(wanted, isPointing) {
    const nearest = (points) =>
      points.reduce((a, b) => (Math.abs(b[0] - wanted) < Math.abs(a[0] - wanted) ? b : a));
    const [step] = nearest(all);
    fill(cursor, { x1: x(step), x2: x(step), visibility: isPointing ? "visible" : "hidden" }, []);
    legend.replaceChildren(
      html("span", { class: "quiet" }, `step ${step}`),
      ...series.map(([name, points], index) => {
        const value = points.find(([at]) => at === step)?.[1];
        return html("span", { class: `c${index % 4}` }, `${name} ${figure(value)}`);
      }),
    );
  }
  chart.addEventListener("pointermove", (event) => {
    const box = chart.getBoundingClientRect();
    const at = ((event.clientX - box.left) / box.width) * width;
    show(scale(left, width - 10, 0, lastStep)(at), true);
  });
  chart.addEventListener("pointerleave", () => show(lastStep, false));
  show(lastStep, false);
  return fill(card, {}, [fill(chart, {}, [cursor])]);
}

function drawCurves(run) {
  const points = (lines, key) =>
    lines.filter((line) => line[key] !== null).map((line) => [line.step, line[key]]);
  const of = (key) => points(run.metrics, key);
  const names = [...new Set(run.evaluations.map((line) => line.name))];
  const evaluation = (name) => points(run.evaluations.filter((line) => line.name === name), "reward");
  const wasFiltered = run.metrics.some((line) => line.reward !== line.reward_trained);
  byId("curves").append(
    curve("Reward", [["sampled", of("reward")], ["trained", wasFiltered ? of("reward_trained") : []]]),
    curve("Evaluation", names.map((name) => [name, evaluation(name)])),
    curve("Length", [["tokens", of("response_length")]]),
    curve("Entropy", [["nats", of("entropy")]]),
    curve("Staleness", [["mean", of("staleness_mean")], ["oldest", of("staleness_max")]]),
    curve("Log-probability gap", [["mean", of("logprob_gap")]]),
    curve("Flat groups and cut-off answers", [["flat", of("flat_fraction")], ["cut off", of("truncated_fraction")]]),
    curve("Gradient norm", [["before clipping", of("grad_norm")]]),
  );
  if (run.metrics.some((line) => line.reward_errors)) {
    byId("curves").append(curve("Failed rewards", [["samples", of("reward_errors")]]));
  }
}
