//! Hosts, their GPUs and their reservations.

use axum::http::Method;
use xce_model::gpu::GpuInfo;
use xce_model::host::HostInfo;
use xce_model::limits::PAGE_ROWS;
use xce_model::time::When;
use xce_model::units::Span;
use xce_protocol::message::{HostControl, HostVerb};

use super::cluster::{done, name, named};
use super::limit;
use crate::blocking::blocking;
use crate::checked_request::{ApiResult, Call};
use crate::field::FieldType;
use crate::field::Location::{Body, Query};
use crate::response::json;
use crate::route::{ResponseKind, Route, schema_of};

pub fn routes() -> Vec<Route> {
    let (get, post) = (|path| (Method::GET, path), |path| (Method::POST, path));
    let paging = [
        Query.field("after", FieldType::Text, "Starts after this name"),
        limit("Rows in the page [default: 1000]"),
    ];
    let reservation = [
        Body.field("name", FieldType::Text, "A reservation of the same name is replaced")
            .required(),
        Body.field("hosts", FieldType::Text.list(), "Names, ranges and @groups").required(),
        Body.field("time", FieldType::Text, "How long it lasts, such as 2h").required(),
        Body.field("begin", FieldType::Text, "When it starts [default: now]"),
        Body.field("users", FieldType::Text.list(), "Whose jobs may run there [default: nobody's]"),
    ];
    vec![
        Route::new(
            get("/v1/hosts"),
            "Lists the hosts",
            paging,
            ResponseKind::Page(schema_of::<Vec<HostInfo>>),
            hosts,
        ),
        Route::new(
            get("/v1/hosts/{name}"),
            "Shows a host",
            [name()],
            ResponseKind::json::<HostInfo>(),
            host,
        ),
        Route::new(
            get("/v1/gpus"),
            "Lists the GPUs",
            [],
            ResponseKind::json::<Vec<GpuInfo>>(),
            gpus,
        ),
        verb("open", "Lets a host take jobs again", |_| HostVerb::Open),
        verb("close", "Starts no more jobs on a host", |reason| HostVerb::Close { reason }),
        verb(
            "drain",
            "Closes a host, and has its worker exit once its jobs have ended",
            |reason| HostVerb::Drain { reason },
        ),
        verb("down", "Declares a host dead, so that its jobs move at once", |reason| {
            HostVerb::Down { reason }
        }),
        verb(
            "remove",
            "Forgets a host whose worker is not connected, and gives up its jobs",
            |_| HostVerb::Remove,
        ),
        Route::new(
            post("/v1/reservations"),
            "Sets hosts aside for a time",
            reservation,
            ResponseKind::NoContent,
            reserve,
        ),
        Route::new(
            post("/v1/reservations/{name}/end"),
            "Ends a reservation",
            [name()],
            ResponseKind::NoContent,
            unreserve,
        ),
    ]
}

fn verb(word: &str, summary: &'static str, verb: fn(Option<String>) -> HostVerb) -> Route {
    let takes_reason = verb(None) != verb(Some(String::new()));
    let reason = takes_reason.then(|| Body.field("reason", FieldType::Text, "Shown with the host"));
    let (path, fields) = (format!("/v1/hosts/{{name}}/{word}"), [name()].into_iter().chain(reason));
    Route::new((Method::POST, &path), summary, fields, ResponseKind::NoContent, move |call| {
        let (hosts, verb) = (Vec::from_iter(call.text("name")), verb(call.text("reason")));
        done(call.client.control_hosts(HostControl::Change { hosts, verb }))
    })
}

async fn hosts(call: Call) -> ApiResult {
    let (after, limit) = (call.text("after"), call.number("limit").unwrap_or(PAGE_ROWS as usize));
    let mut hosts = blocking(&call.client, |client| client.hosts()).await?;
    hosts.retain(|host| Some(&host.name) > after.as_ref());
    let last = hosts.get(limit).map(|_| hosts[limit - 1].name.clone());
    hosts.truncate(limit);
    Ok(call.page(&hosts, last))
}

async fn host(call: Call) -> ApiResult {
    let hosts = blocking(&call.client, |client| client.hosts()).await?;
    named(&call, "host", &hosts, |host| &host.name)
}

async fn gpus(call: Call) -> ApiResult {
    Ok(json(&blocking(&call.client, |client| client.gpus()).await?))
}

async fn reserve(call: Call) -> ApiResult {
    let control = HostControl::Reserve {
        name: call.text("name").unwrap_or_default(),
        hosts: call.list("hosts")?,
        users: call.list("users")?,
        start: call.parsed("begin")?.unwrap_or(When::In(Default::default())),
        length: call.parsed::<Span>("time")?.unwrap_or_default().0,
    };
    done(call.client.control_hosts(control)).await
}

async fn unreserve(call: Call) -> ApiResult {
    let name = call.text("name").unwrap_or_default();
    done(call.client.control_hosts(HostControl::Unreserve { name })).await
}
