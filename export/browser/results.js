// Renders a query's known answers, its ranked suggestions, and the footnotes on their numbers.
import { formatAddress } from "./address.js";
import { NO_ID } from "./constants.js";
import { $, createElement, formatCount, formatNumber } from "./dom.js";
import { renderReasons } from "./reasons.js";

const LOW_PROBABILITY = 0.01;
const INITIAL_KNOWN_COUNT = 12;
const INITIAL_SUGGESTION_COUNT = 10;
const MAX_PAGE_SIZE = 1000;

// `query` is as for `Model.suggest`.
export async function renderResults(context, query) {
  const { model } = context;
  const known = model.getKnownAnswers(query);
  const isNewEntity = query.entity === NO_ID;
  $("query-description").textContent = model.descriptions?.[query.entity] ?? "";
  $("footnotes").replaceChildren(...getFootnotes(model, isNewEntity).map((text) => createElement("p", {}, text)));
  $("known-section").hidden = !known.length;
  $("known-title").textContent = isNewEntity
    ? formatCount(known.length, "fact of yours", "facts of yours")
    : formatCount(known.length, "recorded answer");
  $("known").classList.toggle("yours", isNewEntity);
  $("answers-title").textContent = model.facts ? "Suggested, not recorded" : "Answers";

  await renderPages(context, $("known"), $("more-known"), {
    iterator: known.values(),
    totalCount: known.length,
    getPageSize: (shownCount) => (shownCount ? MAX_PAGE_SIZE : INITIAL_KNOWN_COUNT),
    renderItem: (id) => createElement("li", {}, renderLink(context, id)),
  });
  const totalCount = model.entities.size - known.length;
  await renderPages(context, $("answers"), $("more"), {
    iterator: model.rankAnswers(query),
    totalCount,
    getPageSize: (shownCount) => Math.min(shownCount || INITIAL_SUGGESTION_COUNT, MAX_PAGE_SIZE),
    renderItem: (result) => renderResultRow(context, query, result),
    onPage: (shownCount, isExhausted) => {
      const sentences = [
        `${formatNumber(shownCount)} of ${formatCount(totalCount, "candidate")}.`,
        isExhausted && shownCount < totalCount && "The file ranks no more for an entity of your own.",
        $("answers").querySelector(".unrated") && "Far down a list, the file gives the order but no figure.",
      ];
      $("answer-count").textContent = sentences.filter(Boolean).join(" ");
    },
  });
}

// Fills `list` with the first page of `iterator`, and makes `button` append the next.
function renderPages({ guard }, list, button, { iterator, totalCount, getPageSize, renderItem, onPage }) {
  let shownCount = 0;
  async function renderNextPage() {
    const [rows, pageSize] = [[], Math.min(getPageSize(shownCount), totalCount - shownCount)];
    while (rows.length < pageSize) {
      const { value, done } = await iterator.next();
      if (done) break;
      rows.push(renderItem(value));
    }
    if (shownCount) {
      list.append(...rows);
      (rows[0] ?? list.lastChild).querySelector("a").focus({ preventScroll: true }); // `button` may be hidden next
    } else {
      list.replaceChildren(...rows);
    }
    shownCount += rows.length;
    button.hidden = rows.length < pageSize || shownCount === totalCount;
    button.textContent = `Show ${formatNumber(Math.min(getPageSize(shownCount), totalCount - shownCount))} more`;
    onPage?.(shownCount, button.hidden);
  }
  button.onclick = guard(renderNextPage);
  return renderNextPage();
}

function renderLink({ model, formatter }, entity) {
  return createElement("a", { href: formatAddress(model, { entity }) }, formatter.renderEntity(entity));
}

function renderResultRow(context, query, result) {
  const { id, score, probability } = result;
  const name = createElement("span", { className: "name" }, renderLink(context, id));
  const row = createElement("li", { className: score === undefined ? "unrated" : "" }, name);
  if (probability !== undefined) {
    row.append(createElement("span", { className: "bar", style: `--probability: ${probability}` }));
    row.classList.toggle("unlikely", probability < LOW_PROBABILITY);
  }
  if (score !== undefined) {
    const text = probability === undefined ? score.toFixed(2) : formatPercent(probability);
    row.append(createElement("span", { className: "value", title: `score ${score}` }, text));
  }
  const description = context.model.descriptions?.[id];
  if (description) row.append(createElement("small", { className: "description" }, description));
  if (result.reasons) row.append(renderReasons(context, query, result));
  return row;
}

function getFootnotes(model, isNewEntity) {
  const scaleNote = model.assumption
    ? "Of the answers shown at 80%, about eight in ten should be right. A question can have several " +
      `answers or none, so they need not add up to 100%. ${model.assumption}`
    : "This file gives scores, not percentages. Higher is likelier, within one question.";
  return [
    scaleNote,
    isNewEntity && model.assumption &&
      "They were fitted on entities that the model was trained on, so for a new one they are rougher.",
    model.hasReasons &&
      "A reason is a path of recorded facts, with how often such a path led to a recorded answer" +
        (model.features ? ", or a match in text or attributes." : "."),
    !model.facts &&
      "This file carries no facts, so it cannot tell recorded answers from new ones, or give reasons. " +
        "Export it with --include_facts for those.",
  ].filter(Boolean);
}

// Never rounds to 0% or 100%.
function formatPercent(probability) {
  if (probability < LOW_PROBABILITY) return "<1%";
  return probability > 0.99 ? ">99%" : `${Math.round(100 * probability)}%`;
}
