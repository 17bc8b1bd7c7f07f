// Reads and validates the zip archive at the end of a tfkge export.
import { strFromU8, unzipSync } from "fflate";

const MAX_FORMAT_VERSION = 4;
const RECOVERY_HINT = "Export or copy it again";

// The caller prefixes each error message with the file name.
export async function readArchive(bytes) {
  if (strFromU8(bytes.subarray(4, 8)) !== "TFL3") {
    throw new Error("is not a .tflite model. Choose a file that tfkge exported");
  }
  let members, manifest, entities, relations, descriptions, features;
  try {
    members = unzipSync(bytes);
    const readJson = (name) => JSON.parse(strFromU8(members[name]));
    manifest = readJson("tfkge.json");
    if (manifest.format_version <= MAX_FORMAT_VERSION) {
      [entities, relations] = [readJson("entities.json"), readJson("relations.json")];
      descriptions = members["descriptions.json"] && readJson("descriptions.json");
      const schema = manifest.description.features;
      features = schema && { schema, categories: readJson("features.json").categories };
    }
  } catch {
    throw new Error(`is cut short, or was not exported by tfkge. ${RECOVERY_HINT}`);
  }
  if (!entities) throw new Error("has a newer format than this page reads. Update the page");
  if (!(await verifyChecksum(bytes, manifest.checksums.model))) {
    throw new Error(`is damaged. ${RECOVERY_HINT}`);
  }
  const facts = manifest.has_facts ? new Int32Array(members["facts.int32"].slice().buffer) : null;
  return { manifest, entities, relations, descriptions, features, facts };
}

async function verifyChecksum(bytes, checksum) {
  if (!crypto.subtle) return true; // defined only in a secure context: HTTPS or localhost
  const digest = await crypto.subtle.digest("SHA-256", bytes.subarray(0, checksum.bytes));
  const hexBytes = Array.from(new Uint8Array(digest), (byte) => byte.toString(16).padStart(2, "0"));
  return hexBytes.join("") === checksum.sha256;
}
