import Foundation
import TensorFlowLite

/// Predicts links by label. Reuse one instance; it is not thread-safe.
///
/// iOS has no zip reader, so unpack the labels whenever you add or replace the model. A label's
/// index is its id, which is valid only for the export that it came from:
///
///     unzip model.tflite entities.json relations.json
///
///     let predictor = try LinkPredictor(directory: Bundle.main.bundleURL)
///     try predictor.predictTails(of: "France", by: "borders")
final class LinkPredictor {
  private struct Vocabulary: Decodable { let labels: [String] }

  private let interpreter: Interpreter
  private let entities: [String]
  private let relations: [String]

  init(directory: URL) throws {
    func readLabels(_ name: String) throws -> [String] {
      let json = try Data(contentsOf: directory.appendingPathComponent(name))
      return try JSONDecoder().decode(Vocabulary.self, from: json).labels
    }
    entities = try readLabels("entities.json")
    relations = try readLabels("relations.json")
    interpreter = try Interpreter(modelPath: directory.appendingPathComponent("model.tflite").path)
  }

  /// Returns the top `k` tails of (head, relation, ?), or none for an unknown label.
  func predictTails(of head: String, by relation: String, k: Int = 10) throws -> [String] {
    try runSignature("top_k", [
      "entities": [entities.firstIndex(of: head) ?? -1],
      "relations": [relations.firstIndex(of: relation) ?? -1],
      "directions": [0],
      "k": [k],
      "exclude": [-1],
    ])
  }

  /// Returns ten new tails for an unseen entity, such as the user, that has the tails `liked`.
  func recommendTails(by relation: String, liked: [String]) throws -> [String] {
    let relationId = relations.firstIndex(of: relation) ?? -1
    let facts = liked.prefix(128).flatMap { [relationId, 0, entities.firstIndex(of: $0) ?? -1] }
    return try runSignature("suggest", [
      "entities": [-1],
      "relations": [relationId],
      "directions": [0],
      "new_facts": facts + Array(repeating: -1, count: 128 * 3 - facts.count),
      "ranks": Array(0..<10),
      "include_known": [0],
    ])
  }

  private func runSignature(_ signature: String, _ inputs: [String: [Int]]) throws -> [String] {
    let runner = try interpreter.signatureRunner(with: signature)
    try runner.invoke(with: inputs.mapValues { ids in
      ids.map { Int32($0) }.withUnsafeBufferPointer { Data(buffer: $0) }
    })
    let ids = try runner.output(named: "ids").data.withUnsafeBytes {
      Array($0.bindMemory(to: Int32.self))
    }
    return ids.filter { $0 >= 0 }.map { entities[Int($0)] }
  }
}
