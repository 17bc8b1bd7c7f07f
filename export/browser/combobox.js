// An ARIA combobox with list autocompletion, for mouse, touch and keyboard. Its values are integers.
import { $, createElement } from "./dom.js";

const PAGE_SIZE = 30;

export class Combobox {
  #input;
  #list;
  #callbacks;
  #ids = [];
  #activeIndex = 0;
  #isEdited = false; // since the last selection

  // `callbacks` has findMatches(text), which returns { ids, note }; renderOption(id); onSelect(id);
  // and optionally onInput().
  constructor(input, callbacks) {
    this.#callbacks = callbacks;
    this.#input = input;
    const list = (this.#list = $(input.getAttribute("aria-controls")));
    input.onfocus = () => input.select();
    input.onclick = () => this.#openList();
    input.oninput = () => {
      this.#isEdited = true;
      this.#openList();
      callbacks.onInput?.();
    };
    input.onblur = () => this.#setExpanded(false);
    input.onkeydown = (event) => this.#handleKeyDown(event);
    list.onmousedown = (event) => event.preventDefault(); // the input keeps the focus
    list.onscroll = () => {
      if (list.scrollTop + 2 * list.clientHeight > list.scrollHeight) this.#appendNextPage();
    };
  }

  get #options() {
    return this.#list.querySelectorAll("[role=option]");
  }

  #openList() {
    const { ids, note } = this.#callbacks.findMatches(this.#input.value);
    this.#ids = ids;
    this.#list.replaceChildren(note ? createElement("li", { role: "status" }, note) : "");
    this.#appendNextPage();
    this.#setExpanded(true);
    this.#activateOption(0);
  }

  #appendNextPage() {
    const offset = this.#options.length;
    const options = this.#ids.slice(offset, offset + PAGE_SIZE).map((id) => {
      const properties = { role: "option", id: `${this.#list.id}-${id}`, onclick: () => this.#selectOption(id) };
      return createElement("li", properties, ...this.#callbacks.renderOption(id));
    });
    this.#list.append(...options);
  }

  #activateOption(index) {
    this.#activeIndex = Math.max(0, Math.min(index, this.#ids.length - 1));
    if (this.#activeIndex >= this.#options.length) this.#appendNextPage();
    this.#options.forEach((option, optionIndex) => (option.ariaSelected = optionIndex === this.#activeIndex));
    const option = this.#options[this.#activeIndex];
    this.#input.setAttribute("aria-activedescendant", option?.id ?? "");
    if (index > 0) option?.scrollIntoView({ block: "nearest" });
    else this.#list.scrollTop = 0;
  }

  // With the list closed, Enter submits the input's form, if it has one.
  #handleKeyDown(event) {
    if (event.isComposing) return;
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    const isExpanded = !this.#list.hidden;
    const selects = event.key === "Enter" || (event.key === "Tab" && this.#isEdited && this.#input.value.trim());
    if (step || (event.key === "Enter" && (isExpanded || !this.#input.form))) {
      event.preventDefault();
      if (!isExpanded) return this.#openList();
    }
    if (step) this.#activateOption(this.#activeIndex + step);
    else if (event.key === "Escape") this.#setExpanded(false);
    else if (selects && isExpanded && this.#ids.length) this.#selectOption(this.#ids[this.#activeIndex]);
  }

  #selectOption(id) {
    this.#isEdited = false;
    this.#setExpanded(false);
    this.#callbacks.onSelect(id);
  }

  #setExpanded(isExpanded) {
    this.#list.hidden = !isExpanded;
    this.#input.ariaExpanded = isExpanded;
    if (!isExpanded) this.#input.removeAttribute("aria-activedescendant");
  }
}
