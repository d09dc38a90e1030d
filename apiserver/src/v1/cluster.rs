//! Queues, accounts, resources, and the cluster as a whole.

use axum::http::{Method, StatusCode};
use axum::response::IntoResponse;
use xce_model::account::AccountInfo;
use xce_model::cluster::{ClusterInfo, QueueInfo, Reservation, ResourceInfo};
use xce_model::identity::Claims;
use xce_model::json::ToJson;
use xce_model::metrics::HostShare;
use xce_model::text::suggestion;
use xce_protocol::message::QueueVerb;
use xceclient::{Client, Pending};

use crate::checked_request::{ApiResult, Call};
use crate::field::Location::{Body, Path};
use crate::field::{Field, FieldType};
use crate::problem::Problem;
use crate::response::json;
use crate::route::{ResponseKind, Route};

pub fn routes() -> Vec<Route> {
    let count = [
        name(),
        Body.field("count", FieldType::U53, "How many there are").required(),
        Body.field("host_group", FieldType::Text, "Whose count, if it has one for each host group"),
    ];
    vec![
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
            (Method::GET, "/v1/queues/{name}"),
            "Shows a queue",
            [name()],
            ResponseKind::json::<QueueInfo>(),
            queue,
        ),
        Route::new(
            (Method::PATCH, "/v1/resources/{name}"),
            "Changes a shared resource's count",
            count,
            ResponseKind::NoContent,
            set_resource,
        ),
        queue_verb("open", "Lets a queue accept jobs", QueueVerb::Open),
        queue_verb("close", "Has a queue refuse jobs", QueueVerb::Close),
        queue_verb("activate", "Lets a queue start jobs", QueueVerb::Activate),
        queue_verb("inactivate", "Keeps a queue from starting jobs", QueueVerb::Inactivate),
    ]
}

pub fn name() -> Field {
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

pub async fn done(change: Pending<()>) -> ApiResult {
    change.await?;
    Ok(StatusCode::NO_CONTENT.into_response())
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

pub fn named<T: ToJson>(call: &Call, kind: &str, rows: &[T], name: fn(&T) -> &String) -> ApiResult {
    let wanted = call.text("name").unwrap_or_default();
    let missing = || {
        let near = suggestion(&wanted, rows.iter().map(|row| name(row).as_str()));
        Problem::new(StatusCode::NOT_FOUND, format!("there is no {kind} {wanted:?}{near}"))
    };
    rows.iter().find(|row| *name(row) == wanted).map(json).ok_or_else(missing)
}

async fn queue(call: Call) -> ApiResult {
    let queues = call.client.queues().await?;
    named(&call, "queue", &queues, |queue| &queue.conf.name)
}
