import { watchDetails } from "./details";
import { watchFind } from "./find";
import { watchHistory } from "./history";
import { watchKeys } from "./keys";
import { followLink } from "./link";
import { watchToolbar } from "./toolbar";
import { Viewer } from "./viewer";

const viewer = new Viewer();
for (const watch of [watchToolbar, watchHistory, watchFind, watchDetails, watchKeys, followLink]) watch(viewer);
document.body.dataset.ready = "true";
