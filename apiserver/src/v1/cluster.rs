//! Hosts, queues, resources, and the cluster as a whole.

use axum::http::{Method, StatusCode};
use axum::response::IntoResponse;
use xce_model::Timestamp;
use xce_model::account::AccountInfo;
use xce_model::cluster::{ClusterInfo, QueueInfo, Reservation, ResourceInfo};
use xce_model::gpu::GpuInfo;
use xce_model::host::HostInfo;
use xce_model::identity::Claims;
use xce_model::json::ToJson;
use xce_model::limits::PAGE_ROWS;
use xce_model::metrics::HostShare;
use xce_protocol::message::{HostControl, HostVerb, QueueVerb};
use xceclient::{Client, Dimension, PastTime, Pending, UsageRow};

use super::limit;
use crate::blocking::blocking;
use crate::checked_request::{ApiResult, Call};
use crate::field::Location::{Body, Path, Query};
use crate::field::{Field, FieldType};
use crate::overview::Sample;
use crate::problem::Problem;
use crate::response::json;
use crate::route::{ResponseKind, Route, schema_of};

pub fn routes() -> Vec<Route> {
    let get = |path| (Method::GET, path);
    let paging = [
        Query.field("after", FieldType::Text, "Starts after this name"),
        limit("Rows in the page [default: 1000]"),
    ];
    let count = [
        name(),
        Body.field("count", FieldType::U53, "How many there are").required(),
        Body.field("host_group", FieldType::Text, "Whose count, if it has one for each host group"),
    ];
    let period = [
        Query.field(
            "by",
            FieldType::OneOf(Dimension::ALL.map(Dimension::name).into()).list(),
            "What a row is for [default: user]",
        ),
        Query.field("since", FieldType::Text, "A time, or how long ago [default: 30d]"),
        Query.field("until", FieldType::Text, "Likewise [default: now]"),
    ];
    let mut routes = vec![
        query_route::<ClusterInfo>("/v1/cluster", "Shows the cluster as a whole", Client::cluster),
        query_route::<Vec<AccountInfo>>("/v1/accounts", "Lists the accounts", Client::accounts),
        query_route::<Vec<QueueInfo>>("/v1/queues", "Lists the queues", Client::queues),
        query_route::<Vec<ResourceInfo>>(
            "/v1/resources",
            "Lists the resources that hosts share",
            Client::resources,
        ),
        query_route::<Vec<Reservation>>(
            "/v1/reservations",
            "Lists the times for which hosts are set aside",
            Client::reservations,
        ),
        query_route::<Vec<HostShare>>(
            "/v1/slots",
            "Lists what each job holds on each host",
            Client::host_shares,
        ),
        query_route::<Claims>("/v1/token", "Shows whose this token is", Client::claims),
        Route::new(
            get("/v1/hosts"),
            "Lists the hosts",
            paging,
            ResponseKind::Page(schema_of::<Vec<HostInfo>>),
            hosts,
        ),
        Route::new(
            get("/v1/gpus"),
            "Lists the GPUs",
            [],
            ResponseKind::json::<Vec<GpuInfo>>(),
            gpus,
        ),
        Route::new(
            get("/v1/hosts/{name}"),
            "Shows a host",
            [name()],
            ResponseKind::json::<HostInfo>(),
            host,
        ),
        Route::new(
            get("/v1/queues/{name}"),
            "Shows a queue",
            [name()],
            ResponseKind::json::<QueueInfo>(),
            queue,
        ),
        Route::new(
            get("/v1/usage"),
            "Sums up what was used in a period",
            period,
            ResponseKind::json::<Vec<UsageRow>>(),
            usage,
        ),
        Route::new(
            get("/v1/samples"),
            "Gives the load of each second of the last hour, as this server saw it",
            [],
            ResponseKind::json::<Vec<Sample>>(),
            samples,
        ),
        Route::new(
            (Method::PATCH, "/v1/resources/{name}"),
            "Changes a shared resource's count",
            count,
            ResponseKind::NoContent,
            set_resource,
        ),
    ];
    routes.extend([
        host_verb("open", "Lets a host take jobs again", |_| HostVerb::Open),
        host_verb("close", "Starts no more jobs on a host", |reason| HostVerb::Close { reason }),
        host_verb(
            "drain",
            "Closes a host, and has its worker exit once its jobs have ended",
            |reason| HostVerb::Drain { reason },
        ),
        queue_verb("open", "Lets a queue accept jobs", QueueVerb::Open),
        queue_verb("close", "Has a queue refuse jobs", QueueVerb::Close),
        queue_verb("activate", "Lets a queue start jobs", QueueVerb::Activate),
        queue_verb("inactivate", "Keeps a queue from starting jobs", QueueVerb::Inactivate),
    ]);
    routes
}

fn name() -> Field {
    Path.field("name", FieldType::Text, "Its name")
}

fn query_route<T: ToJson + 'static>(
    path: &str,
    summary: &'static str,
    ask: fn(&Client) -> Pending<T>,
) -> Route {
    Route::new(
        (Method::GET, path),
        summary,
        [],
        ResponseKind::json::<T>(),
        move |call| async move { Ok(json(&ask(&call.client).await?)) },
    )
}

async fn done(change: Pending<()>) -> ApiResult {
    change.await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}

fn host_verb(word: &str, summary: &'static str, verb: fn(Option<String>) -> HostVerb) -> Route {
    let reason = (verb(None) != HostVerb::Open)
        .then(|| Body.field("reason", FieldType::Text, "Shown with the host"));
    let (path, fields) = (format!("/v1/hosts/{{name}}/{word}"), [name()].into_iter().chain(reason));
    Route::new((Method::POST, &path), summary, fields, ResponseKind::NoContent, move |call| {
        let (hosts, verb) = (Vec::from_iter(call.text("name")), verb(call.text("reason")));
        done(call.client.control_hosts(HostControl::Change { hosts, verb }))
    })
}

fn queue_verb(word: &str, summary: &'static str, verb: QueueVerb) -> Route {
    let path = format!("/v1/queues/{{name}}/{word}");
    Route::new((Method::POST, &path), summary, [name()], ResponseKind::NoContent, move |call| {
        done(call.client.control_queue(call.text("name").unwrap_or_default(), verb))
    })
}

async fn set_resource(call: Call) -> ApiResult {
    let (name, count) = (call.text("name").unwrap_or_default(), call.number("count").unwrap_or(0));
    done(call.client.set_resource(name, call.text("host_group"), count)).await
}

async fn hosts(call: Call) -> ApiResult {
    let (after, limit) = (call.text("after"), call.number("limit").unwrap_or(PAGE_ROWS as usize));
    let mut hosts = blocking(&call.client, |client| client.hosts()).await?;
    hosts.retain(|host| Some(&host.name) > after.as_ref());
    let last = hosts.get(limit).map(|_| hosts[limit - 1].name.clone());
    hosts.truncate(limit);
    Ok(call.page(&hosts, last))
}

fn named<T: ToJson>(call: &Call, kind: &str, rows: &[T], name: fn(&T) -> &String) -> ApiResult {
    let wanted = call.text("name").unwrap_or_default();
    let missing = || Problem::new(StatusCode::NOT_FOUND, format!("there is no {kind} {wanted:?}"));
    rows.iter().find(|row| *name(row) == wanted).map(json).ok_or_else(missing)
}

async fn host(call: Call) -> ApiResult {
    let hosts = blocking(&call.client, |client| client.hosts()).await?;
    named(&call, "host", &hosts, |host| &host.name)
}

async fn gpus(call: Call) -> ApiResult {
    Ok(json(&blocking(&call.client, |client| client.gpus()).await?))
}

async fn queue(call: Call) -> ApiResult {
    let queues = call.client.queues().await?;
    named(&call, "queue", &queues, |queue| &queue.conf.name)
}

async fn samples(call: Call) -> ApiResult {
    Ok(json(&call.server.overview.samples()))
}

async fn usage(call: Call) -> ApiResult {
    let since = call.parsed("since")?.unwrap_or_else(PastTime::month_ago).0;
    let until = call.parsed::<PastTime>("until")?.map(|until| until.0);
    let by = call.list("by")?;
    if since >= until.unwrap_or_else(Timestamp::now) {
        return Err(Problem::unusable("since", "is not before the end of the period"));
    }
    let until = until.unwrap_or(Timestamp::NEVER);
    Ok(json(&blocking(&call.client, move |client| client.usage_by(&by, since, until)).await?))
}
