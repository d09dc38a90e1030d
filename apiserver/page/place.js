// Remembering the user's place in each entry of the browser's history, for Back and Forward.

const ENTRIES_KEPT = 30;
const places = new Map();

history.scrollRestoration = "manual";

export const randomKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

export const forgetPlaces = () => places.clear();

/**
 * An object in which the present entry's view keeps what its address does not hold. The window's
 * scroll position is kept there too, and is restored once `root` has grown enough.
 */
export function enterPlace(root, signal) {
  if (!history.state?.key) history.replaceState({ key: randomKey() }, "");
  const { key } = history.state;
  const kept = places.get(key) ?? { scrollY: 0 };
  places.delete(key);
  places.set(key, kept);
  if (places.size > ENTRIES_KEPT) places.delete(places.keys().next().value);

  let isRestoring = true;
  const growth = new ResizeObserver(() => {
    window.scrollTo(0, kept.scrollY);
    if (window.scrollY >= kept.scrollY - 1) stopRestoring();
  });
  function stopRestoring() {
    isRestoring = false;
    growth.disconnect();
  }
  function note() {
    if (!isRestoring && history.state?.key === key) kept.scrollY = window.scrollY;
  }
  growth.observe(root);
  signal.addEventListener("abort", stopRestoring);
  for (const input of ["wheel", "touchmove", "keydown", "pointerdown"]) window.addEventListener(input, stopRestoring, { signal });
  window.addEventListener("scroll", note, { signal });
  return kept;
}
