// Selects the queries to suggest for an entity. A query type is a relation and a direction.
import { HEADS, NO_ID, TAILS } from "./constants.js";

const MAX_SUGGESTED_TYPES = 8;
const PEER_SAMPLE_SIZE = 100;
const MIN_PEER_FRACTION = 0.4;
const MIN_PLAUSIBLE_FRACTION = 0.05;
const MAX_PROBED_TYPES = 100;
const INITIAL_QUERY = { maxEntities: 300, maxCandidates: 24, minKnown: 2, maxKnown: 6 };

export const encodeQueryType = ({ relation, direction }) => 2 * relation + direction;
export const decodeQueryType = (key) => ({ relation: key >> 1, direction: key & 1 });
export const invertQueryType = ({ relation, direction }) => ({ relation, direction: 1 - direction });

// Returns every query type, those for tails first.
export function listQueryTypes(model) {
  return [TAILS, HEADS].flatMap((direction) => model.relations.labels.map((_, relation) => ({ relation, direction })));
}

// Returns query types for `subject`, which is { entity, newEntity }, the most relevant first.
export async function suggestQueryTypes(model, subject) {
  const edges = subject.entity === NO_ID ? subject.newEntity.facts : model.facts?.getEdges(subject.entity);
  let types = model.facts ? selectByFacts(model.facts, edges) : [];
  // Format 1's probabilities are conditional on the query having an answer.
  if (!types.length && model.assumption && !model.isFormat1) {
    const probes = (await probeQueryTypes(model, subject)).sort((a, b) => b.probability - a.probability);
    types = probes.filter(({ probability }) => probability >= probes[0].probability / 2).map(({ type }) => type);
  }
  if (!types.length) types = listQueryTypes(model).filter(({ direction }) => direction === TAILS);
  return types.slice(0, MAX_SUGGESTED_TYPES);
}

// Returns the query types that `entity` is a plausible answer to, the one that it answers most often
// first. Where the model cannot tell, every type is plausible.
export async function listAnsweredTypes(model, entity) {
  const edges = model.facts?.getEdges(entity) ?? [];
  let weights = new Map(); // by the key of the entity's own query type; 0 for a plausible one
  if (edges.length) {
    for (const [key, fraction] of computePeerFractions(model.facts, edges).fractions) {
      if (fraction >= MIN_PLAUSIBLE_FRACTION) weights.set(key, 0);
    }
    for (const key of edges.map(encodeQueryType)) weights.set(key, weights.get(key) + 1);
  } else {
    weights = new Map(listQueryTypes(model).map((type) => [encodeQueryType(type), 0]));
    const probes = model.assumption ? await probeQueryTypes(model, { entity }) : [];
    const maxProbability = Math.max(...probes.map(({ probability }) => probability));
    for (const { type, probability, expectedCount } of probes) {
      if (probability >= MIN_PLAUSIBLE_FRACTION * maxProbability) weights.set(encodeQueryType(type), expectedCount);
      else weights.delete(encodeQueryType(type));
    }
  }
  return [...weights]
    .map(([key, weight]) => ({ ...invertQueryType(decodeQueryType(key)), weight }))
    .sort((a, b) => b.weight - a.weight || a.direction - b.direction);
}

// Returns the query that the page starts with: a high-degree entity, with a few known answers, and
// probable new ones that have reasons.
export async function selectInitialQuery(model, idsByDegree) {
  let best;
  const candidates = model.facts && !model.isFormat1 ? listQueriesWithFewAnswers(model.facts, idsByDegree) : [];
  for (const query of candidates.slice(0, INITIAL_QUERY.maxCandidates)) {
    const score = (await model.suggest(query))
      .filter(({ reasons }) => reasons?.length)
      .reduce((sum, { probability = 0 }) => sum + probability ** 2, 0);
    if (!best || score > best.score) best = { query, score };
  }
  return best?.query ?? { entity: idsByDegree[0] };
}

// Returns the types of `edges`, and those that MIN_PEER_FRACTION of the entity's peers have.
function selectByFacts(facts, edges) {
  if (!edges.length) return [];
  const { fractions, edgesByPeer } = computePeerFractions(facts, edges);
  return [...fractions]
    .filter(([, fraction]) => fraction >= MIN_PEER_FRACTION)
    .sort(([a, x], [b, y]) => decodeQueryType(a).direction - decodeQueryType(b).direction || y - x)
    .map(([key]) => decodeQueryType(key))
    .filter(({ relation, direction }) => direction !== HEADS || !isSymmetric(relation, edgesByPeer));
}

// Computes the fraction of an entity's peers that have each query type, plus 1 for the types of its
// own `edges`. Its peers are the entities that share its rarest edge type.
function computePeerFractions(facts, edges) {
  const keys = new Set(edges.map(encodeQueryType));
  const peers = [...keys]
    .map((key) => facts.getSourceEntities(decodeQueryType(key)))
    .reduce((a, b) => (!a.length || (b.length && b.length < a.length) ? b : a));
  const stride = Math.ceil(peers.length / PEER_SAMPLE_SIZE);
  const edgesByPeer = peers.filter((_, index) => index % stride === 0).map((peer) => facts.getEdges(peer));
  const fractions = new Map([...keys].map((key) => [key, 1]));
  for (const key of edgesByPeer.flatMap((peerEdges) => [...new Set(peerEdges.map(encodeQueryType))])) {
    fractions.set(key, (fractions.get(key) ?? 0) + 1 / edgesByPeer.length);
  }
  return { fractions, edgesByPeer };
}

// For a symmetric relation, "… borders France?" duplicates "France borders …?".
function isSymmetric(relation, edgesByPeer) {
  let [neighborCount, mutualCount] = [0, 0];
  for (const edges of edgesByPeer) {
    const neighbors = edges.filter((edge) => edge.relation === relation).map((edge) => edge.entity);
    const distinctCount = new Set(neighbors).size;
    neighborCount += distinctCount;
    mutualCount += neighbors.length - distinctCount;
  }
  return mutualCount > neighborCount / 2;
}

// Returns, for the first query types, the top answer's probability and the sum of the first page's.
async function probeQueryTypes(model, subject) {
  const probes = [];
  for (const type of listQueryTypes(model).filter((type) => encodeQueryType(type) < MAX_PROBED_TYPES)) {
    const probabilities = (await model.suggest({ ...subject, ...type })).map(({ probability }) => probability);
    probes.push({ type, probability: probabilities[0] ?? 0, expectedCount: probabilities.reduce((a, b) => a + b, 0) });
  }
  return probes;
}

function listQueriesWithFewAnswers(facts, idsByDegree) {
  return idsByDegree.slice(0, INITIAL_QUERY.maxEntities).flatMap((entity) =>
    [...Map.groupBy(facts.getEdges(entity), encodeQueryType)]
      .filter(([, { length }]) => INITIAL_QUERY.minKnown <= length && length <= INITIAL_QUERY.maxKnown)
      .map(([key]) => ({ entity, ...decodeQueryType(key) }))
      .filter(({ direction }) => direction === TAILS),
  );
}
