package example

import java.nio.ByteBuffer
import java.nio.IntBuffer
import org.tensorflow.lite.Interpreter

/**
 * Predicts links by label. Reuse one instance; it is not thread-safe.
 *
 * In build.gradle.kts, with Google's Maven repository, `google()`:
 *
 *     dependencies { implementation("com.google.ai.edge.litert:litert:1.4.2") }
 *     android { androidResources { noCompress += "tflite" } }
 *
 * With the model in the app's assets:
 *
 *     val asset = assets.openFd("model.tflite")
 *     val file = FileInputStream(asset.fileDescriptor).channel
 *         .map(FileChannel.MapMode.READ_ONLY, asset.startOffset, asset.declaredLength)
 *     LinkPredictor(file).predictTails("France", "borders")
 */
class LinkPredictor(file: ByteBuffer) : AutoCloseable {
    private val archive = Archive(file)
    private val interpreter = Interpreter(file)

    /** Returns the top `k` tails of (head, relation, ?), or none for an unknown label. */
    fun predictTails(head: String, relation: String, k: Int = 10): List<String> = runSignature(
        "top_k",
        k,
        buildQueryInputs(archive.entities.indexOf(head), relation) +
            mapOf("k" to k, "exclude" to arrayOf(intArrayOf(NO_ID))),
    )

    /** Returns ten new tails for an unseen entity, such as the user, that has the tails `liked`. */
    fun recommendTails(relation: String, liked: List<String>): List<String> {
        val newFacts = Array(MAX_NEW_FACTS) { row ->
            val tail = liked.getOrNull(row)?.let(archive.entities::indexOf) ?: NO_ID
            intArrayOf(archive.relations.indexOf(relation), TAILS, tail)
        }
        val inputs = mapOf(
            "new_facts" to newFacts,
            "ranks" to IntArray(10) { it },
            "include_known" to intArrayOf(0),
        )
        return runSignature("suggest", 10, buildQueryInputs(NO_ID, relation) + inputs)
    }

    override fun close() = interpreter.close()

    private fun buildQueryInputs(entity: Int, relation: String): Map<String, Any> = mapOf(
        "entities" to intArrayOf(entity),
        "relations" to intArrayOf(archive.relations.indexOf(relation)),
        "directions" to intArrayOf(TAILS),
    )

    private fun runSignature(
        signature: String,
        maxResults: Int,
        inputs: Map<String, Any>,
    ): List<String> {
        val ids = IntBuffer.allocate(maxResults)
        interpreter.runSignature(inputs, mapOf<String, Any>("ids" to ids), signature)
        return ids.array().take(ids.position()).filter { it != NO_ID }.map { archive.entities[it] }
    }

    private companion object {
        const val TAILS = 0
        const val NO_ID = -1
        const val MAX_NEW_FACTS = 128
    }
}
