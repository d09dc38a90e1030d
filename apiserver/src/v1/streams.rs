//! The routes that answer with server-sent events.

use axum::http::Method;
use serde_json::{Value, json};
use xce_model::event::Event;
use xce_model::json::GenerationView;

use super::job_id;
use crate::checked_request::{ApiResult, Call};
use crate::field::Location::{Header, Query};
use crate::field::{Field, FieldType};
use crate::route::{ResponseKind, Route, schema_of};
use crate::{events, stream};

const LAST_EVENT_ID: &str = "Last-Event-ID";

pub fn routes() -> Vec<Route> {
    let follow = Query.field(
        "follow",
        FieldType::Flag,
        "With false, it ends after what has happened so far",
    );
    let get = |path| (Method::GET, path);
    vec![
        Route::new(
            get("/v1/events"),
            "Follows what happens, from now or from a cursor",
            cursor(FieldType::U53).into_iter().chain([follow]),
            ResponseKind::Stream(schema_of::<Event>),
            events,
        ),
        Route::new(
            get("/v1/jobs/{id}/generations"),
            "Follows a job's generations until it ends",
            cursor(FieldType::U32).into_iter().chain([job_id()]),
            ResponseKind::Stream(schema_of::<GenerationView>),
            generations,
        ),
        Route::new(
            get("/v1/overview"),
            "Follows the cluster at a glance, as the web page does",
            [],
            ResponseKind::Stream(schema_of::<Value>),
            overview,
        ),
    ]
}

fn cursor(kind: FieldType) -> [Field; 2] {
    [
        Query.field("after", kind.clone(), "Starts after the event with this id"),
        Header.field(LAST_EVENT_ID, kind, "The same, and it wins"),
    ]
}

fn resumes_after<T: TryFrom<u64>>(call: &Call) -> Option<T> {
    call.number(LAST_EVENT_ID).or(call.number("after"))
}

async fn events(call: Call) -> ApiResult {
    let newest = call.client.event_page(None, false).await?.newest;
    let (cursor, last) = (
        resumes_after(&call).unwrap_or(newest),
        (call.flag("follow") == Some(false)).then_some(newest),
    );
    let (server, client) = (call.server, call.client.clone());
    Ok(stream::of_events(&call.client, |sink| async move {
        // A cursor can be ahead of the newest event after a backup has been restored.
        if cursor > newest {
            sink.send(events::gap(cursor, newest)).await;
        }
        server.feed.relay(client, cursor.min(newest), last, sink).await
    }))
}

async fn generations(call: Call) -> ApiResult {
    let (job, client) = (call.job()?, call.client.clone());
    let mut next = resumes_after(&call).map_or(0, |last: u32| last.saturating_add(1));
    let detail = client.job(job).await?;
    if detail.info.counts.is_some() {
        return Err(crate::problem::Problem::unusable(
            "id",
            "is an array; name one of its elements",
        ));
    }
    Ok(stream::of_events(&call.client, |sink| async move {
        while let Some(roster) = client.members(job, Some(next)).await? {
            let generation = GenerationView::new(&roster, None);
            sink.send(stream::event(None, Some(roster.generation.into()), &generation)).await;
            next = roster.generation.saturating_add(1);
        }
        sink.send(stream::event(Some("end"), None, &json!({}))).await;
        Ok(())
    }))
}

async fn overview(call: Call) -> ApiResult {
    Ok(stream::of_events(&call.client, |sink| call.server.overview.relay(sink)))
}
