function drawHeadlines(run) {
  const change = (lines) => `${figure(lines[0].reward)} → ${figure(lines.at(-1).reward)}`;
  const facts = [["Steps", `${run.metrics.length} of ${run.steps}`]];
  if (run.metrics.length) {
    const seconds = run.metrics.reduce((sum, line) => sum + line.step_seconds, 0);
    facts.push(["Time in steps", duration(seconds)], ["Reward", change(run.metrics)]);
  }
  for (const name of new Set(run.evaluations.map((line) => line.name))) {
    const lines = run.evaluations.filter((line) => line.name === name);
    facts.push([`Evaluation ${name} (${lines.at(-1).counts})`, change(lines)]);
  }
  document.title = `${run.model}: rollmesh report`;
  byId("model").textContent = run.model;
  byId("run").textContent = `rollmesh run ${run.run_id}`;
  byId("headlines").append(
    ...facts.map(([name, fact]) => html("div", {}, html("dt", {}, name), html("dd", {}, fact))),
  );
}

const content = JSON.parse(byId("content").textContent);
for (const draw of [drawHeadlines, drawCurves, drawTimeline, drawSamples]) draw(content);
