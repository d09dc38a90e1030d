//! Hosts, queues, resources, and the cluster as a whole.

use axum::http::{Method, StatusCode};
use axum::response::IntoResponse;
use xce_model::Timestamp;
use xce_model::cluster::{ClusterInfo, QueueInfo, Reservation, ResourceInfo};
use xce_model::host::HostInfo;
use xce_model::identity::Claims;
use xce_model::json::ToJson;
use xce_model::limits::PAGE_ROWS;
use xce_model::metrics::HostShare;
use xce_protocol::message::{HostControl, HostVerb, QueueVerb};
use xceclient::{Client, Dimension, Past, Pending, UsageRow};

use super::limit;
use crate::blocking::blocking;
use crate::call::{Answer, Call};
use crate::field::Place::{Body, Path, Query};
use crate::field::{Field, Kind};
use crate::overview::Sample;
use crate::problem::Problem;
use crate::response::json;
use crate::route::{Gives, Route, schema_of};

pub fn routes() -> Vec<Route> {
    let get = |path| (Method::GET, path);
    let paging = [
        Query.field("after", Kind::Text, "Starts after this name"),
        limit("Rows in the page [default: 1000]"),
    ];
    let count = [
        name(),
        Body.field("count", Kind::U53, "How many there are").required(),
        Body.field("host_group", Kind::Text, "Whose count, if it has one for each host group"),
    ];
    let period = [
        Query.field(
            "by",
            Kind::OneOf(Dimension::ALL.map(Dimension::name).into()).list(),
            "What a row is for [default: user]",
        ),
        Query.field("since", Kind::Text, "A time, or how long ago [default: 30d]"),
        Query.field("until", Kind::Text, "Likewise [default: now]"),
    ];
    let mut routes = vec![
        reading::<ClusterInfo>("/v1/cluster", "Shows the cluster as a whole", Client::cluster),
        reading::<Vec<QueueInfo>>("/v1/queues", "Lists the queues", Client::queues),
        reading::<Vec<ResourceInfo>>(
            "/v1/resources",
            "Lists the resources that hosts share",
            Client::resources,
        ),
        reading::<Vec<Reservation>>(
            "/v1/reservations",
            "Lists the times for which hosts are set aside",
            Client::reservations,
        ),
        reading::<Vec<HostShare>>(
            "/v1/slots",
            "Lists what each job holds on each host",
            Client::slots,
        ),
        reading::<Claims>("/v1/token", "Shows whose this token is", Client::claims),
        Route::new(
            get("/v1/hosts"),
            "Lists the hosts",
            paging,
            Gives::Page(schema_of::<Vec<HostInfo>>),
            hosts,
        ),
        Route::new(
            get("/v1/hosts/{name}"),
            "Shows a host",
            [name()],
            Gives::json::<HostInfo>(),
            host,
        ),
        Route::new(
            get("/v1/queues/{name}"),
            "Shows a queue",
            [name()],
            Gives::json::<QueueInfo>(),
            queue,
        ),
        Route::new(
            get("/v1/usage"),
            "Sums up what was used in a period",
            period,
            Gives::json::<Vec<UsageRow>>(),
            usage,
        ),
        Route::new(
            get("/v1/samples"),
            "Gives the load of each second of the last hour, as this server saw it",
            [],
            Gives::json::<Vec<Sample>>(),
            samples,
        ),
        Route::new(
            (Method::PATCH, "/v1/resources/{name}"),
            "Changes a shared resource's count",
            count,
            Gives::NoContent,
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
    Path.field("name", Kind::Text, "Its name")
}

fn reading<T: ToJson + 'static>(
    path: &str,
    summary: &'static str,
    ask: fn(&Client) -> Pending<T>,
) -> Route {
    Route::new((Method::GET, path), summary, [], Gives::json::<T>(), move |call| async move {
        Ok(json(&ask(&call.client).await?))
    })
}

async fn done(change: Pending<()>) -> Answer {
    change.await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}

fn host_verb(word: &str, summary: &'static str, verb: fn(Option<String>) -> HostVerb) -> Route {
    let reason = (verb(None) != HostVerb::Open)
        .then(|| Body.field("reason", Kind::Text, "Shown with the host"));
    let (path, fields) = (format!("/v1/hosts/{{name}}/{word}"), [name()].into_iter().chain(reason));
    Route::new((Method::POST, &path), summary, fields, Gives::NoContent, move |call| {
        let (hosts, verb) = (Vec::from_iter(call.text("name")), verb(call.text("reason")));
        done(call.client.control_hosts(HostControl::Change { hosts, verb }))
    })
}

fn queue_verb(word: &str, summary: &'static str, verb: QueueVerb) -> Route {
    let path = format!("/v1/queues/{{name}}/{word}");
    Route::new((Method::POST, &path), summary, [name()], Gives::NoContent, move |call| {
        done(call.client.control_queue(call.text("name").unwrap_or_default(), verb))
    })
}

async fn set_resource(call: Call) -> Answer {
    let (name, count) = (call.text("name").unwrap_or_default(), call.number("count").unwrap_or(0));
    done(call.client.set_resource(name, call.text("host_group"), count)).await
}

async fn hosts(call: Call) -> Answer {
    let (after, limit) = (call.text("after"), call.number("limit").unwrap_or(PAGE_ROWS as usize));
    let mut hosts = blocking(&call.client, |client| client.hosts()).await?;
    hosts.retain(|host| Some(&host.name) > after.as_ref());
    let last = hosts.get(limit).map(|_| hosts[limit - 1].name.clone());
    hosts.truncate(limit);
    Ok(call.page(&hosts, last))
}

fn named<T: ToJson>(call: &Call, kind: &str, rows: &[T], name: fn(&T) -> &String) -> Answer {
    let wanted = call.text("name").unwrap_or_default();
    let missing = || Problem::new(StatusCode::NOT_FOUND, format!("there is no {kind} {wanted:?}"));
    rows.iter().find(|row| *name(row) == wanted).map(json).ok_or_else(missing)
}

async fn host(call: Call) -> Answer {
    let hosts = blocking(&call.client, |client| client.hosts()).await?;
    named(&call, "host", &hosts, |host| &host.name)
}

async fn queue(call: Call) -> Answer {
    let queues = call.client.queues().await?;
    named(&call, "queue", &queues, |queue| &queue.conf.name)
}

async fn samples(call: Call) -> Answer {
    Ok(json(&call.server.overview.samples()))
}

async fn usage(call: Call) -> Answer {
    let since = call.parsed("since")?.unwrap_or_else(Past::month_ago).0;
    let until = call.parsed::<Past>("until")?.map_or_else(Timestamp::now, |until| until.0);
    let by = call.list("by")?;
    if since >= until {
        return Err(Problem::unusable("since", "is not before the end of the period"));
    }
    Ok(json(&blocking(&call.client, move |client| client.usage_by(&by, since, until)).await?))
}
