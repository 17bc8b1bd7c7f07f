// The form that describes an entity which the model has never seen.
import { Combobox } from "./combobox.js";
import { TAILS } from "./constants.js";
import { $, createElement, formatList } from "./dom.js";
import { FeatureForm, parseCells } from "./feature-form.js";
import { decodeQueryType, encodeQueryType, invertQueryType, listAnsweredTypes, listQueryTypes } from "./queries.js";

const TYPICAL_ANSWER_COUNT = 3;
const DEBOUNCE_MILLISECONDS = 300;

export class NewEntityForm {
  #model;
  #search;
  #formatter;
  #onChange;
  #featureForm;
  #debounceTimer;
  #facts = [];
  #answer; // the selected entity of the fact that is being entered
  #plausibleKeys = []; // the query types that `#answer` can answer, the likeliest first
  #isTypeChosen = false; // by the user; until then the relation follows from `#answer`

  // Calls `onChange()` after each edit of `value`. `guard` wraps an event handler to report its errors.
  constructor({ model, search, formatter, guard }, onChange) {
    [this.#model, this.#search, this.#formatter, this.#onChange] = [model, search, formatter, onChange];
    new Combobox($("new-answer"), {
      findMatches: (text) => this.#findMatches(text),
      renderOption: (id) => formatter.renderEntityOption(id),
      onSelect: guard((id) => this.#selectAnswer(id)),
      onInput: () => this.#clearAnswer(),
    });
    $("new-query").onchange = () => {
      this.#isTypeChosen = true;
      this.#renderMismatch();
    };
    this.#featureForm = new FeatureForm($("new-features"), model.features);
    $("new-name").oninput = $("new-features").oninput = () => {
      this.#renderFacts();
      clearTimeout(this.#debounceTimer);
      this.#debounceTimer = setTimeout(guard(() => model.isOpen && onChange()), DEBOUNCE_MILLISECONDS);
    };
    $("new-fact").onsubmit = guard((event) => {
      event.preventDefault();
      return this.#addFact();
    });
    $("new-facts").onclick = guard(({ target }) => {
      if (!target.matches("button")) return;
      this.#facts.splice(Number(target.value), 1);
      $("add").focus();
      return this.#notifyChange();
    });
    $("new-query").replaceChildren();
    this.value = { name: "", facts: [], features: [] };
  }

  // { name, facts, features }. A fact is { relation, direction, entity }; see `FeatureForm.value`.
  get value() {
    return { name: $("new-name").value.trim(), facts: [...this.#facts], features: this.#featureForm.value };
  }

  set value({ name, facts, features }) {
    this.#featureForm.value = features;
    [$("new-name").value, $("new-answer").value, this.#facts] = [name, "", [...facts]];
    this.#clearAnswer();
    this.#renderFacts();
  }

  get isEmpty() {
    const cells = parseCells(this.#model.features?.schema ?? [], this.value);
    return !this.#facts.length && cells.every((cell) => cell === undefined);
  }

  get #queryType() {
    return decodeQueryType(Number($("new-query").value));
  }

  get #isMismatch() {
    return this.#answer !== undefined && !this.#plausibleKeys.includes(encodeQueryType(this.#queryType));
  }

  // For an empty `text`, the recorded answers of a chosen query type come first.
  #findMatches(text) {
    if (text.trim() || !this.#isTypeChosen) return this.#search.findMatches(text);
    return { ids: [...new Set([...this.#listRecordedAnswers(), ...this.#search.idsByDegree])] };
  }

  #listRecordedAnswers() {
    const answers = new Set(this.#model.facts?.getSourceEntities(invertQueryType(this.#queryType)));
    return this.#search.idsByDegree.filter((id) => answers.has(id));
  }

  async #selectAnswer(entity) {
    $("new-answer").value = this.#formatter.getName(entity);
    this.#plausibleKeys = (await listAnsweredTypes(this.#model, entity)).map(encodeQueryType);
    this.#answer = entity;
    if (!this.#isTypeChosen) $("new-query").value = this.#plausibleKeys[0];
    this.#renderTypeOptions();
  }

  #clearAnswer() {
    this.#answer = undefined;
    this.#renderTypeOptions();
  }

  async #addFact() {
    const { maxNewFacts } = this.#model;
    if (this.#facts.length >= maxNewFacts) return showNote(`The model takes at most ${maxNewFacts} facts.`);
    if (this.#answer === undefined) {
      const text = $("new-answer").value;
      const [bestMatch] = text.trim() ? this.#search.findMatches(text).ids : [];
      if (bestMatch === undefined) return showNote("Choose the entity that it is related to.");
      await this.#selectAnswer(bestMatch);
      if (this.#isMismatch) return; // the user reads the note, and may add the fact all the same
    }
    const fact = { ...this.#queryType, entity: this.#answer };
    const isSameFact = (other) => encodeQueryType(other) === encodeQueryType(fact) && other.entity === fact.entity;
    if (!this.#facts.some(isSameFact)) this.#facts.push(fact);
    [$("new-answer").value, this.#answer] = ["", undefined];
    await this.#notifyChange();
  }

  #notifyChange() {
    clearTimeout(this.#debounceTimer);
    this.#renderFacts();
    return this.#onChange();
  }

  #renderFacts() {
    this.#formatter.newEntityName = $("new-name").value.trim() || $("new-name").placeholder;
    const rows = this.#facts.map((edge, index) => {
      const fact = this.#formatter.renderFact(this.#toTriple(edge));
      const buttonProperties = { type: "button", value: index, ariaLabel: `Remove ${fact.textContent}` };
      return createElement("li", {}, fact, createElement("button", buttonProperties, "×"));
    });
    $("new-facts").replaceChildren(...rows);
    this.#renderTypeOptions();
  }

  // Each option is the whole fact that "Add" would add.
  #renderTypeOptions() {
    const selectedKey = $("new-query").value || 0;
    const options = listQueryTypes(this.#model).map((type) => {
      const text = this.#formatter.formatFact(this.#toTriple({ ...type, entity: this.#answer }));
      return new Option(text, encodeQueryType(type));
    });
    $("new-query").replaceChildren(...options);
    $("new-query").value = selectedKey;
    this.#renderMismatch();
  }

  #renderMismatch() {
    if (!this.#isMismatch) return showNote("");
    const getName = (id) => this.#formatter.getName(id);
    const typicalNames = this.#listRecordedAnswers().slice(0, TYPICAL_ANSWER_COUNT).map(getName);
    const likeliestFact = this.#toTriple({ ...decodeQueryType(this.#plausibleKeys[0]), entity: this.#answer });
    const sentences = [
      `${getName(this.#answer)} is an unusual answer for this relation.`,
      typicalNames.length && `Usual ones are ${formatList(typicalNames)}.`,
      `Did you mean “${this.#formatter.formatFact(likeliestFact)}”?`,
    ];
    showNote(sentences.filter(Boolean).join(" "));
  }

  #toTriple({ relation, direction, entity }) {
    const newId = this.#model.entities.size;
    return direction === TAILS ? [newId, relation, entity] : [entity, relation, newId];
  }
}

function showNote(text) {
  $("new-note").textContent = text;
}
