import { watchDetails } from "./details/panel";
import { watchFind } from "./find";
import { watchHistory } from "./history";
import { watchKeys } from "./keys";
import { watchLegend } from "./legend";
import { followLink } from "./link";
import { watchPanels } from "./panels";
import { watchPath } from "./path";
import { watchToolbar } from "./toolbar";
import { Viewer } from "./viewer";

function start(): void {
  const viewer = new Viewer();
  const watchers = [
    watchPanels,
    watchToolbar,
    watchHistory,
    watchLegend,
    watchPath,
    watchFind,
    watchDetails,
    watchKeys,
    followLink,
  ];
  for (const watch of watchers) watch(viewer);
  document.body.dataset.ready = "true";
}

// A frame in a notebook may have no size yet, and the graph cannot be fitted to none.
// No resize event tells of a size that comes before the first layout, but an observer does.
const observer = new ResizeObserver(startIfSized);
observer.observe(document.documentElement);
startIfSized();

function startIfSized(): void {
  if (!innerWidth || !innerHeight) return;
  observer.disconnect();
  start();
}
