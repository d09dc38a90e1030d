//! The OpenAPI document, from the routes that are served and the types that they answer with.

use serde_json::{Map, Value, json};
use xce_model::json::ToJson;
use xce_protocol::message::RELEASE;

use crate::call::BODY_BYTES;
use crate::field::{Field, Place};
use crate::problem::Problem;
use crate::route::{Gives, Route};

const PROBLEMS: [(&str, &str); 10] = [
    ("400", "An input is not of the form given here"),
    ("401", "The token is missing, or is not valid"),
    ("403", "The token's user may not do this"),
    ("404", "What it names does not exist"),
    ("409", "It does not fit the present state of a job, a queue, a key or a worker"),
    ("413", "The body is too large"),
    ("415", "The body is not JSON"),
    ("422", "An input has a value that cannot be used"),
    ("503", "No controller answers, or it cannot take the request now; nothing was done"),
    ("504", "The change was sent and not answered; repeat it with its Idempotency-Key"),
];

pub fn document(routes: &[Route]) -> Value {
    let (mut paths, mut schemas) = (json!({}), Map::new());
    for route in routes {
        paths[&route.path][route.method.as_str().to_lowercase()] = operation(route);
    }
    let problems =
        PROBLEMS.map(|(status, why)| (status, body(why, "application/json", &Problem::schema())));
    let mut problems = Value::from_iter(problems);
    [&mut paths, &mut problems].into_iter().for_each(|part| name_schemas(part, &mut schemas));
    let about = format!(
        "Sizes are bytes, durations are seconds, and times are RFC 3339. A body may have up to {} MiB.",
        BODY_BYTES >> 20
    );
    json!({
        "openapi": "3.1.0",
        "info": { "title": "XCE", "version": RELEASE, "description": about },
        "security": [{ "token": [] }],
        "paths": paths,
        "components": {
            "securitySchemes": {
                "token": { "type": "http", "scheme": "bearer", "description": "From `xcectl access token`" },
            },
            "responses": problems,
            "schemas": schemas,
        },
    })
}

fn operation(route: &Route) -> Value {
    let words = route.path.split('/').skip(2).map(|word| match word.starts_with('{') {
        true => format!("by_{}", word.trim_matches(['{', '}'])),
        false => word.into(),
    });
    let id =
        format!("{}_{}", route.method.as_str().to_lowercase(), Vec::from_iter(words).join("_"));
    let problems = PROBLEMS
        .map(|(status, _)| (status, json!({ "$ref": format!("#/components/responses/{status}") })));
    let mut operation = json!({
        "operationId": id,
        "summary": route.summary,
        "tags": [if matches!(route.gives, Gives::Stream(_)) { Some("streams") } else { route.path.split('/').nth(2) }],
        "parameters": Vec::from_iter(route.fields.iter().filter_map(parameter)),
        "responses": Value::from_iter([success(&route.gives)].into_iter().chain(problems)),
    });
    let fields = Vec::from_iter(route.fields.iter().filter(|field| field.place == Place::Body));
    if !fields.is_empty() {
        let required = Vec::from_iter(fields.iter().filter(|it| it.is_required).map(|it| &it.name));
        let schema = json!({
            "type": "object",
            "properties": Value::from_iter(fields.iter().map(|field| (&field.name, property(field)))),
            "required": required,
            "additionalProperties": false,
        });
        operation["requestBody"] = json!({ "required": !required.is_empty(), "content": { "application/json": { "schema": schema } } });
    }
    operation
}

fn parameter(field: &Field) -> Option<Value> {
    let place = match field.place {
        Place::Path => "path",
        Place::Query => "query",
        Place::Header => "header",
        Place::Body => return None,
    };
    let Field { name, help, is_required, kind, .. } = field;
    Some(
        json!({ "name": name, "in": place, "description": help, "required": is_required, "schema": kind.schema() }),
    )
}

/// A null counts as left out.
fn property(field: &Field) -> Value {
    let mut schema = field.kind.schema();
    schema["description"] = field.help.into();
    if let Some(example) = &field.example {
        schema["examples"] = json!([example]);
    }
    if !field.is_required {
        let kinds =
            schema["type"].as_array().cloned().unwrap_or_else(|| vec![schema["type"].clone()]);
        schema["type"] = kinds.into_iter().chain(["null".into()]).collect();
    }
    schema
}

fn body(description: &str, media: &str, schema: &Value) -> Value {
    json!({ "description": description, "content": { media: { "schema": schema } } })
}

fn success(gives: &Gives) -> (&'static str, Value) {
    let with_header = |mut response: Value, name: &str, help: &str| {
        response["headers"] = json!({ name: { "description": help, "schema": str::schema() } });
        response
    };
    match gives {
        Gives::Json(schema) => ("200", body("Done", "application/json", schema)),
        Gives::Created(schema) => (
            "201",
            with_header(
                body("Accepted durably", "application/json", schema),
                "Location",
                "The job",
            ),
        ),
        Gives::Page(row) => {
            let page =
                body("One page", "application/json", &json!({ "type": "array", "items": row }));
            (
                "200",
                with_header(
                    page,
                    "Link",
                    "With rel=\"next\" if more may follow, even after a short page",
                ),
            )
        }
        Gives::Nothing => ("204", json!({ "description": "Done" })),
        Gives::Log => {
            let log = body("The bytes that the job wrote", "text/plain", &str::schema());
            ("200", with_header(log, "XCE-Offset", "Where in the file they start"))
        }
        Gives::Stream(data) => (
            "200",
            body(
                "Server-sent events; the schema is that of each one's data",
                "text/event-stream",
                data,
            ),
        ),
    }
}

/// Moves each schema that has a title into `named`, and leaves a reference.
fn name_schemas(value: &mut Value, named: &mut Map<String, Value>) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| name_schemas(item, named)),
        Value::Object(fields) => {
            fields.values_mut().for_each(|field| name_schemas(field, named));
            if let Some(title) = value["title"].as_str().map(String::from) {
                let reference = json!({ "$ref": format!("#/components/schemas/{title}") });
                named.insert(title, std::mem::replace(value, reference));
            }
        }
        _ => {}
    }
}
