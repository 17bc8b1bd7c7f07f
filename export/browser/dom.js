export const $ = (id) => document.getElementById(id);

// Labels come from the model file, so a string in `children` becomes a text node, never markup.
export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

export const formatNumber = new Intl.NumberFormat("en").format;

export function formatCount(count, singular, plural = `${singular}s`) {
  return `${formatNumber(count)} ${count === 1 ? singular : plural}`;
}

export function formatList(items) {
  return new Intl.ListFormat("en-GB").format(items);
}
