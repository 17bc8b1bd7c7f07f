// The controls that query one model. A new instance replaces the previous one's event handlers.
import { formatAddress, parseAddress } from "./address.js";
import { Combobox } from "./combobox.js";
import { NO_ID, TAILS } from "./constants.js";
import { $, createElement } from "./dom.js";
import { Formatter } from "./formatter.js";
import { NewEntityForm } from "./new-entity-form.js";
import { decodeQueryType, encodeQueryType, listQueryTypes, selectInitialQuery, suggestQueryTypes } from "./queries.js";
import { renderResults } from "./results.js";
import { EntitySearch, normalizeText } from "./search.js";

const isSameType = (a, b) => encodeQueryType(a) === encodeQueryType(b);

export class QueryView {
  #context;
  #form;
  #entity; // the selected entity of the graph; kept while a new entity is queried
  #isNewEntity = false;
  #suggestedTypes = [];
  #queryType;
  #isQueryChosen = false; // by the user, for this subject

  // `guard` wraps an event handler, so that it clears the last error and reports its own.
  constructor(model, guard) {
    this.#context = { model, guard, search: new EntitySearch(model), formatter: new Formatter(model) };
  }

  async initialize() {
    const { model, search } = this.#context;
    const initialQuery = await selectInitialQuery(model, search.idsByDegree);
    this.#entity = initialQuery.entity;
    this.#bindEventHandlers(initialQuery);
    $("modes").hidden = !model.maxNewFacts;
    // The address is not rewritten: it may belong to a file that the user has yet to open again.
    await this.#restoreQuery(parseAddress(model, location.hash) ?? initialQuery);
  }

  get #subject() {
    return this.#isNewEntity ? { entity: NO_ID, newEntity: this.#form.value } : { entity: this.#entity };
  }

  get #name() {
    return this.#context.formatter.getName(this.#subject.entity);
  }

  #bindEventHandlers(initialQuery) {
    const { model, search, formatter, guard } = this.#context;
    const navigate = (update) => guard(async (value) => {
      await update(value);
      this.#writeAddress("pushState");
    });
    const chooseQuery = navigate((key) => {
      this.#isQueryChosen = true;
      return this.#runQuery(decodeQueryType(key));
    });
    new Combobox($("entity"), {
      findMatches: (text) => search.findMatches(text),
      renderOption: (id) => formatter.renderEntityOption(id),
      onSelect: navigate(async (id) => {
        this.#entity = id;
        await this.#updateSubject(this.#queryType);
        if (document.activeElement === $("entity")) $("entity").select();
      }),
    });
    new Combobox($("other-query"), {
      findMatches: (text) => this.#findQueryTypes(text),
      renderOption: (key) => [formatter.formatQuery(this.#name, decodeQueryType(key))],
      onSelect: chooseQuery,
    });
    $("suggested-queries").onclick = ({ target }) => chooseQuery(Number(target.value));
    for (const [id, isNewEntity] of [["mode-existing", false], ["mode-new", true]]) {
      $(id).onclick = navigate(() => {
        this.#isNewEntity = isNewEntity;
        return this.#updateSubject();
      });
    }
    this.#form = new NewEntityForm(this.#context, async () => {
      await this.#updateSubject($("results").hidden ? undefined : this.#queryType, this.#isQueryChosen);
      this.#writeAddress("replaceState");
    });
    // Fires for "Back" and "Forward", for an edited address, and for a link to an answer.
    window.onpopstate = guard(async () => {
      const hadFocus = $("results").contains(document.activeElement);
      const query = parseAddress(model, location.hash);
      await this.#restoreQuery(query ?? initialQuery);
      if (query) this.#writeAddress("replaceState");
      if (hadFocus) $("query-title").focus();
    });
  }

  #writeAddress(method) {
    const queryType = $("results").hidden ? {} : this.#queryType;
    const address = formatAddress(this.#context.model, { ...this.#subject, ...queryType });
    if (address !== location.hash) history[method](null, "", address);
  }

  #restoreQuery({ entity, newEntity, ...queryType }) {
    this.#isNewEntity = entity === NO_ID;
    if (newEntity) this.#form.value = newEntity;
    else this.#entity = entity;
    return "relation" in queryType ? this.#updateSubject(queryType, true) : this.#updateSubject(this.#queryType);
  }

  #findQueryTypes(text) {
    const { model, formatter } = this.#context;
    const words = normalizeText(text).trim().split(" ");
    const ids = listQueryTypes(model)
      .filter((type) => words.every((word) => normalizeText(formatter.formatQuery(this.#name, type)).includes(word)))
      .map(encodeQueryType);
    return { ids, note: !ids.length && "No question has those words." };
  }

  // Keeps `queryType` for the new subject if it is one of the suggested types, or `isRequired`.
  async #updateSubject(queryType, isRequired = false) {
    $("mode-existing").ariaPressed = $("new-entity").hidden = !this.#isNewEntity;
    $("mode-new").ariaPressed = $("entity-combobox").hidden = this.#isNewEntity;
    $("entity").value = this.#context.formatter.getName(this.#entity);
    $("results").hidden = this.#isNewEntity && this.#form.isEmpty;
    this.#isQueryChosen = isRequired && !$("results").hidden;
    if ($("results").hidden) return;
    const types = (this.#suggestedTypes = await suggestQueryTypes(this.#context.model, this.#subject));
    if (isRequired || (queryType && types.some((type) => isSameType(type, queryType)))) return this.#runQuery(queryType);
    // Prefers a query type that the user's new facts do not already answer.
    const answeredKeys = new Set(this.#subject.newEntity?.facts.map(encodeQueryType));
    const unanswered = types.find((type) => type.direction === TAILS && !answeredKeys.has(encodeQueryType(type)));
    return this.#runQuery(unanswered ?? types[0]);
  }

  async #runQuery({ relation, direction }) {
    const { formatter } = this.#context;
    const queryType = (this.#queryType = { relation, direction });
    const buttons = this.#suggestedTypes.map((type) =>
      createElement("button", { value: encodeQueryType(type) }, formatter.formatQuery(this.#name, type)),
    );
    // Unchanged buttons are not replaced, so that the one just pressed keeps the focus.
    const container = $("suggested-queries");
    const serializeButtons = (list) => Array.from(list, (button) => button.value + button.textContent).join();
    if (serializeButtons(buttons) !== serializeButtons(container.children)) container.replaceChildren(...buttons);
    for (const button of container.children) {
      button.ariaPressed = Number(button.value) === encodeQueryType(queryType);
    }
    $("other-query").value = "";
    await renderResults(this.#context, { ...this.#subject, ...queryType });
    $("query-title").textContent = formatter.formatQuery(this.#name, queryType);
  }
}
