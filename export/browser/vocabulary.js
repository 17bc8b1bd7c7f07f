// The labels of entities or relations, and their display names.
const IRI = /^<?[a-z][\w+.-]*:\/\/\S*[/#]([^\s/#>]+)\/?>?$/i;

export class Vocabulary {
  #ambiguousNames = new Set();

  constructor({ labels, names }) {
    this.size = labels.length;
    this.labels = labels;
    this.names = labels.map((label, id) => names?.[id] || getIriLocalName(label) || label);
    const seenNames = new Set();
    for (const name of this.names) (seenNames.has(name) ? this.#ambiguousNames : seenNames).add(name);
  }

  hasAmbiguousName(id) {
    return this.#ambiguousNames.has(this.names[id]);
  }
}

function getIriLocalName(label) {
  const localName = IRI.exec(label)?.[1];
  try {
    return localName && decodeURIComponent(localName);
  } catch {
    return localName; // invalid percent-encoding
  }
}
