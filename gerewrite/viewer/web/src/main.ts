import { watchDetails } from "./details/panel";
import { watchFind } from "./find";
import { watchHistory } from "./history";
import { watchKeys } from "./keys";
import { followLink } from "./link";
import { watchPath } from "./path";
import { watchToolbar } from "./toolbar";
import { Viewer } from "./viewer";

function start(): void {
  const viewer = new Viewer();
  const watchers = [watchToolbar, watchHistory, watchPath, watchFind, watchDetails, watchKeys, followLink];
  for (const watch of watchers) watch(viewer);
  document.body.dataset.ready = "true";
}

// A frame in a notebook may have no size yet, and the graph cannot be fitted to none.
if (innerWidth && innerHeight) start();
else addEventListener("resize", start, { once: true });
