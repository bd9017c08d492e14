"""The viewer: one offline HTML page. `web` has the sources of its script, and `static` what they build to."""
