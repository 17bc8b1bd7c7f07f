const IDLE_TIMEOUT_SECONDS = 30;

// Returns the bytes at `url`, or null on a 404. Calls `onProgress(receivedBytes, totalBytes)`.
// The caller prefixes each error message with the file name.
export async function downloadFile(url, signal, onProgress) {
  const timeout = new AbortController();
  let timer;
  const resetTimeout = () => {
    clearTimeout(timer);
    timer = setTimeout(() => timeout.abort(), 1000 * IDLE_TIMEOUT_SECONDS);
  };
  try {
    resetTimeout();
    const response = await fetch(url, { signal: AbortSignal.any([signal, timeout.signal]) });
    if (response.status === 404) return null;
    if (!response.ok) throw new Error(`the server answered ${response.status}`);
    const totalBytes = Number(response.headers.get("Content-Length"));
    let receivedBytes = 0;
    const byteCounter = new TransformStream({
      transform(chunk, controller) {
        resetTimeout();
        onProgress((receivedBytes += chunk.length), totalBytes);
        controller.enqueue(chunk);
      },
    });
    return new Uint8Array(await new Response(response.body.pipeThrough(byteCounter)).arrayBuffer());
  } catch (error) {
    let cause = error instanceof TypeError ? "the connection failed" : error.message;
    if (timeout.signal.aborted) cause = `nothing came for ${IDLE_TIMEOUT_SECONDS} seconds`;
    throw new Error(`did not download: ${cause}`);
  } finally {
    clearTimeout(timer);
  }
}
