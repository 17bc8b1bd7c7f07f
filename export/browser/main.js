// Loads the default model, or a file that the user selects, and shows progress and errors.
import { $, formatCount } from "./dom.js";
import { downloadFile } from "./download.js";
import { QueryView } from "./query-view.js";

const DEFAULT_MODEL_PATH = "model.tflite";
const NO_MODEL_MESSAGE = "Open a .tflite file that tfkge exported.";

// A dynamic import, so that missing npm packages give an error message.
const modelModule = import("./model.js");
modelModule.then(({ startRuntime }) => startRuntime()).catch(() => {}); // `loadModel` reports both errors

let model;
let statusText = NO_MODEL_MESSAGE;
let loadController; // aborted when the user selects another file

// `readBytes` takes an AbortSignal, and returns the file's bytes, or null if it does not exist.
async function loadModel(name, readBytes) {
  loadController?.abort();
  const { signal } = (loadController = new AbortController());
  $("error").hidden = true;
  showProgress(`Opening ${name}…`);
  try {
    const bytes = await readBytes(signal);
    const { openModel } = await modelModule.catch(() => {
      throw new Error("cannot run without this page's libraries. Run npm install in its directory");
    });
    if (signal.aborted) return;
    if (bytes) {
      showProgress(`Starting ${name}…`);
      const newModel = await openModel(bytes);
      if (signal.aborted) return newModel.close();
      await showModel(newModel, name, bytes.length);
    }
  } catch (error) {
    if (signal.aborted) return;
    showError(`${name} ${error.message}.`, readBytes === downloadDefaultModel);
  }
  if (signal.aborted) return;
  $("progress").hidden = true;
  $("status").textContent = statusText;
}

async function showModel(newModel, name, byteCount) {
  // Wraps an event handler. The user has moved on, so it hides the last error, and shows its own.
  const guard = (handler) => async (value) => {
    $("error").hidden = true;
    try {
      await handler(value);
    } catch (error) {
      showError(`${name} could not answer (${error.message}).`);
    }
  };
  model?.close();
  model = newModel;
  await guard(() => new QueryView(model, guard).initialize())();
  statusText = [
    name,
    formatMegabytes(byteCount),
    formatCount(model.entities.size, "entity", "entities"),
    model.facts ? formatCount(model.facts.size, "fact") : "no facts",
  ].join(" · ");
  $("query-view").hidden = false;
}

function downloadDefaultModel(signal) {
  return downloadFile(DEFAULT_MODEL_PATH, signal, (received, total) => {
    // With Content-Encoding, `total` is the compressed size, which `received` can exceed.
    const fraction = received <= total ? received / total : undefined;
    const amount = formatMegabytes(received) + (fraction ? ` of ${formatMegabytes(total)}` : "");
    showProgress(`Downloading ${DEFAULT_MODEL_PATH}: ${amount}`, fraction);
  });
}

async function readSelectedFile(file) {
  const content = await file.arrayBuffer().catch(() => {
    throw new Error("could not be read. Choose it again");
  });
  return new Uint8Array(content);
}

function showProgress(text, fraction) {
  $("status").textContent = text;
  $("progress").hidden = false;
  if (fraction) $("progress").value = fraction;
  else $("progress").removeAttribute("value");
}

function showError(text, canRetry = false) {
  $("error-text").textContent = text;
  $("retry").hidden = !canRetry;
  $("error").hidden = false;
}

function formatMegabytes(byteCount) {
  return `${(byteCount / 1e6).toFixed(1)} MB`;
}

$("file").onchange = ({ target }) => {
  const [file] = target.files;
  target.value = ""; // otherwise selecting the same file name again fires no change event
  if (file) loadModel(file.name, () => readSelectedFile(file));
};
$("retry").onclick = () => {
  $("file").focus(); // the button is about to be hidden
  loadModel(DEFAULT_MODEL_PATH, downloadDefaultModel);
};
$("query-view").oninput = () => ($("error").hidden = true);
loadModel(DEFAULT_MODEL_PATH, downloadDefaultModel);
