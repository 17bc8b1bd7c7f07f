package example

import java.nio.ByteBuffer
import java.nio.ByteOrder
import java.security.MessageDigest
import java.util.zip.ZipInputStream
import org.json.JSONObject

/** Reads the labels from an exported `.tflite` file. Throws if its checksum is wrong. */
class Archive(file: ByteBuffer) {
    val entities: List<String>
    val relations: List<String>

    init {
        // Android's ZipFile rejects a file that does not start as a zip, so slice the archive out.
        val view = file.duplicate().order(ByteOrder.LITTLE_ENDIAN)
        val centralDirectoryOffset = view.getInt(view.limit() - 6)
        val archiveOffset = view.getInt(centralDirectoryOffset + 42)
        view.position(archiveOffset)
        val zip = ZipInputStream(ByteArray(view.remaining()).also { view.get(it) }.inputStream())
        val members = generateSequence { zip.nextEntry }
            .filter { it.name.endsWith(".json") }
            .associate { it.name to JSONObject(zip.readBytes().decodeToString()) }

        val manifest = members.getValue("tfkge.json")
        require(manifest.getInt("format_version") <= 4) { "The model has a newer format." }
        view.position(0).limit(archiveOffset)
        val digest = MessageDigest.getInstance("SHA-256").apply { update(view) }.digest()
        val expected = manifest.getJSONObject("checksums").getJSONObject("model").getString("sha256")
        require(digest.joinToString("") { "%02x".format(it) } == expected) { "The model is damaged." }

        fun readLabels(member: String): List<String> {
            val array = members.getValue(member).getJSONArray("labels")
            return List(array.length()) { array.getString(it) }
        }
        entities = readLabels("entities.json")
        relations = readLabels("relations.json")
    }
}
