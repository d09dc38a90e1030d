//! The web page's files, which are built into the program as they are written.

use axum::Router;
use axum::http::header;
use axum::routing::get;

const SCRIPT: &str = "text/javascript; charset=utf-8";

macro_rules! files {
    ($($name:literal $kind:expr,)*) => {
        [$((concat!("/", $name), $kind, include_str!(concat!("../page/", $name))),)*]
    };
}

pub fn router() -> Router {
    let index = ("/", "text/html; charset=utf-8", include_str!("../page/index.html"));
    let files = files! {
        "icon.svg" "image/svg+xml",
        "style.css" "text/css; charset=utf-8",
        "accounts.js" SCRIPT,
        "actions.js" SCRIPT,
        "api.js" SCRIPT,
        "array.js" SCRIPT,
        "dialogs.js" SCRIPT,
        "dom.js" SCRIPT,
        "flow.js" SCRIPT,
        "form.js" SCRIPT,
        "format.js" SCRIPT,
        "gauges.js" SCRIPT,
        "graph.js" SCRIPT,
        "history.js" SCRIPT,
        "host.js" SCRIPT,
        "hosts.js" SCRIPT,
        "job.js" SCRIPT,
        "jobs.js" SCRIPT,
        "live.js" SCRIPT,
        "log.js" SCRIPT,
        "main.js" SCRIPT,
        "overview.js" SCRIPT,
        "place.js" SCRIPT,
        "plot.js" SCRIPT,
        "screen.js" SCRIPT,
        "slots.js" SCRIPT,
        "submit.js" SCRIPT,
        "timeline.js" SCRIPT,
        "usage.js" SCRIPT,
        "widgets.js" SCRIPT,
    };
    files.into_iter().chain([index]).fold(Router::new(), |router, (path, kind, text)| {
        router.route(path, get(async move || ([(header::CONTENT_TYPE, kind)], text)))
    })
}
