// Stores the query in the URL's fragment, which a browser sends to no server. It holds labels,
// because ids differ between exports.
import { NO_ID } from "./constants.js";

const DIRECTION_NAMES = ["tail", "head"];

// Formats { entity, relation, direction, newEntity } as a fragment. Only `entity` is required.
export function formatAddress({ entities, relations }, { entity, relation, direction, newEntity }) {
  const parameters = new URLSearchParams();
  if (entity === NO_ID) {
    const facts = newEntity.facts.map((fact) => [relations.labels[fact.relation], fact.direction, entities.labels[fact.entity]]);
    parameters.set("new", JSON.stringify({ ...newEntity, facts }));
  } else {
    parameters.set("entity", entities.labels[entity]);
  }
  if (relation !== undefined) {
    parameters.set("relation", relations.labels[relation]);
    parameters.set("predict", DIRECTION_NAMES[direction]);
  }
  return `#${parameters}`;
}

// The inverse of `formatAddress`. Returns undefined if `model` does not have the fragment's entity.
export function parseAddress(model, fragment) {
  const parameters = new URLSearchParams(fragment.slice(1));
  const relation = model.relations.labels.indexOf(parameters.get("relation"));
  const direction = Math.max(0, DIRECTION_NAMES.indexOf(parameters.get("predict")));
  const queryType = relation < 0 ? {} : { relation, direction };
  const newEntity = parameters.has("new") && model.maxNewFacts && parseNewEntity(model, parameters.get("new"));
  if (newEntity) return { entity: NO_ID, newEntity, ...queryType };
  const entity = model.entities.labels.indexOf(parameters.get("entity"));
  return entity < 0 ? undefined : { entity, ...queryType };
}

function parseNewEntity({ entities, relations, maxNewFacts }, text) {
  try {
    const { name = "", facts: rows = [], features = [] } = JSON.parse(text);
    const facts = rows.slice(0, maxNewFacts).map(([relation, direction, entity]) => ({
      relation: relations.labels.indexOf(relation),
      direction: Number(Boolean(direction)),
      entity: entities.labels.indexOf(entity),
    }));
    if (facts.some(({ relation, entity }) => relation < 0 || entity < 0)) return undefined;
    return { name: String(name), facts, features: features.map(([column, texts]) => [column, texts.map(String)]) };
  } catch {
    return undefined; // a truncated or edited address
  }
}
