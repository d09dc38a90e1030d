//! The OpenAPI document, made from the routes that are served and the views that they answer with.

use axum::http::Method;
use schemars::SchemaGenerator;
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use serde_json::{Value, json};
use utoipa::openapi::path::{Operation, Parameter, ParameterIn};
use utoipa::openapi::request_body::RequestBody;
use utoipa::openapi::schema::{AdditionalProperties, AnyOf, SchemaType};
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{
    Array, Components, Content, Header, HttpMethod, Info, Object, ObjectBuilder, OneOfBuilder,
    OpenApi, Paths, Ref, RefOr, Required, Response, ResponseBuilder, Schema, Type,
};
use xce_protocol::message::RELEASE;

use crate::checked_request::BODY_BYTES;
use crate::field::{Field, FieldType, Location};
use crate::problem::Problem;
use crate::route::{BodySchema, ResponseKind, Route, schema_of};

const JSON: &str = "application/json";

const PROBLEMS: [(&str, &str); 11] = [
    ("400", "An input is not of the form given here"),
    ("401", "The token is missing, or is not valid"),
    ("403", "The token's user may not do this"),
    ("404", "What it names does not exist"),
    ("408", "The body, or the end of the job that is waited for, did not come in time"),
    ("409", "It does not fit the present state of a job, a queue, a key or a worker"),
    ("413", "The body is too large"),
    ("415", "The body is not JSON"),
    ("422", "An input has a value that cannot be used"),
    ("503", "No controller answers, or it cannot take the request now; nothing was done"),
    ("504", "The change was sent and not answered; repeat it with its Idempotency-Key"),
];

pub fn document(routes: &[Route]) -> Value {
    let mut generator = schema_generator();
    let mut paths = Paths::new();
    for route in routes {
        let method = match route.method {
            Method::GET => HttpMethod::Get,
            Method::POST => HttpMethod::Post,
            Method::PATCH => HttpMethod::Patch,
            ref other => unreachable!("no route is declared with {other}"),
        };
        paths.add_path_operation(&route.path, vec![method], operation(route, &mut generator));
    }
    let token = Http::builder()
        .scheme(HttpAuthScheme::Bearer)
        .description(Some("From `xcectl access token`"));
    let mut components =
        Components::builder().security_scheme("token", SecurityScheme::Http(token.build()));
    for (status, why) in PROBLEMS {
        let problem = body_schema(schema_of::<Problem>, &mut generator);
        components = components.response(status, response(why, JSON, problem).build());
    }
    let about = format!(
        "Sizes are bytes, durations are seconds, and times are RFC 3339. A body may have up to {} MiB.",
        BODY_BYTES >> 20
    );
    let document = OpenApi::builder()
        .info(Info::builder().title("XCE").version(RELEASE).description(Some(about)))
        .security(Some([SecurityRequirement::new("token", [""; 0])]))
        .paths(paths)
        .components(Some(components.build()));
    // The named schemas go in as schemars wrote them, since utoipa's types lack some keywords.
    let mut document = json!(document.build());
    document["components"]["schemas"] = generator.take_definitions(true).into();
    document
}

fn schema_generator() -> SchemaGenerator {
    // Formats such as `uint32` are not OpenAPI's, and generators of clients warn about them.
    let keep_only_date_formats = RecursiveTransform(|schema: &mut schemars::Schema| {
        if schema.get("format").is_some_and(|format| format != "date-time") {
            schema.remove("format");
        }
    });
    let settings =
        SchemaSettings::draft2020_12().for_serialize().with_transform(keep_only_date_formats);
    settings.with(|settings| settings.definitions_path = "/components/schemas".into()).into()
}

/// A body is a named view, a list of them, or any JSON.
fn body_schema(describe: BodySchema, generator: &mut SchemaGenerator) -> RefOr<Schema> {
    match describe(generator).to_value() {
        Value::Bool(_) => Object::with_type(SchemaType::AnyValue).into(),
        schema => serde_json::from_value(schema).expect("it is a reference or a list of them"),
    }
}

fn operation(route: &Route, generator: &mut SchemaGenerator) -> Operation {
    let words =
        Vec::from_iter(route.path.split('/').skip(2).map(|word| match word.starts_with('{') {
            true => format!("by_{}", word.trim_matches(['{', '}'])),
            false => word.into(),
        }));
    let is_stream = matches!(route.response_kind, ResponseKind::Stream(_));
    let (status, success) = success(&route.response_kind, generator);
    let mut operation = Operation::builder()
        .operation_id(Some(format!("{}_{}", route.method.as_str().to_lowercase(), words.join("_"))))
        .summary(Some(route.summary))
        .tag(if is_stream { "streams" } else { &words[0] })
        .parameters(Some(route.fields.iter().filter_map(parameter)))
        .request_body(request_body(&route.fields))
        .response(status, success);
    for (status, _) in PROBLEMS {
        operation = operation.response(status, Ref::from_response_name(status));
    }
    operation.build()
}

fn required(is_required: bool) -> Required {
    if is_required { Required::True } else { Required::False }
}

fn parameter(field: &Field) -> Option<Parameter> {
    let location = match field.location {
        Location::Path => ParameterIn::Path,
        Location::Query => ParameterIn::Query,
        Location::Header => ParameterIn::Header,
        Location::Body => return None,
    };
    let parameter = Parameter::builder()
        .name(&field.name)
        .parameter_in(location)
        .description(Some(field.help))
        .required(required(field.is_required))
        .schema(Some(input_schema(&field.kind)));
    Some(parameter.build())
}

fn request_body(fields: &[Field]) -> Option<RequestBody> {
    let body = Some(object_schema(fields).build()).filter(|body| !body.properties.is_empty())?;
    let request = RequestBody::builder().required(Some(required(!body.required.is_empty())));
    Some(request.content(JSON, Content::new(Some(body))).build())
}

fn object_schema(fields: &[Field]) -> ObjectBuilder {
    let mut body =
        Object::builder().additional_properties(Some(AdditionalProperties::FreeForm(false)));
    for field in fields.iter().filter(|field| field.location == Location::Body) {
        let mut choices = AnyOf::builder().item(input_schema(&field.kind));
        match field.is_required {
            true => body = body.required(&field.name),
            // A null counts as left out.
            false => choices = choices.item(Object::with_type(Type::Null)),
        }
        let property = choices.description(Some(field.help)).examples(field.example.clone());
        body = body.property(&field.name, property);
    }
    body
}

fn input_schema(kind: &FieldType) -> Schema {
    let typed = |kind: Type| ObjectBuilder::new().schema_type(kind);
    let scalar = match kind {
        FieldType::Text => typed(Type::String),
        FieldType::Flag => typed(Type::Boolean),
        FieldType::Whole { least, most } => {
            typed(Type::Integer).minimum(Some(*least)).maximum(Some(*most))
        }
        FieldType::Job => {
            typed(Type::String).pattern(Some("^[0-9]{1,19}(_[0-9]{1,10})?$")).examples(["1"])
        }
        FieldType::OneOf(words) => typed(Type::String).enum_values(Some(words.iter().copied())),
        FieldType::Setting => {
            Object::builder().schema_type(SchemaType::from_iter([Type::String, Type::Number]))
        }
        FieldType::Object(fields) => object_schema(fields),
        // Answers give ids as numbers, and a list may be made of those.
        FieldType::List(item) if matches!(**item, FieldType::Job) => {
            let number = typed(Type::Integer).minimum(Some(0)).maximum(Some(1u64 << 53));
            let either = OneOfBuilder::new().item(input_schema(item)).item(number);
            return Array::new(Schema::from(either.build())).into();
        }
        FieldType::List(item) => return Array::new(input_schema(item)).into(),
        FieldType::Settings => {
            let one = || input_schema(&FieldType::Setting);
            let by_name = Object::builder().additional_properties(Some(one()));
            return Schema::AnyOf(
                AnyOf::builder().item(one()).item(Array::new(one())).item(by_name).build(),
            );
        }
    };
    scalar.build().into()
}

fn response(description: &str, media: &str, schema: RefOr<Schema>) -> ResponseBuilder {
    Response::builder().description(description).content(media, Content::new(Some(schema)))
}

/// The status and the response of a route that succeeds.
fn success(
    response_kind: &ResponseKind,
    generator: &mut SchemaGenerator,
) -> (&'static str, Response) {
    let text = || Object::with_type(Type::String);
    let header = |help| Header::builder().schema(Some(text())).description(Some(help)).build();
    let mut schema = |describe| body_schema(describe, generator);
    let (status, response) = match *response_kind {
        ResponseKind::Json(body) => ("200", response("Done", JSON, schema(body))),
        ResponseKind::Created(body) => {
            let created = response("Accepted durably", JSON, schema(body));
            ("201", created.header("Location", header("The job")))
        }
        ResponseKind::Page(rows) => {
            let link = header("With rel=\"next\" if more may follow, even after a short page");
            ("200", response("One page", JSON, schema(rows)).header("Link", link))
        }
        ResponseKind::NoContent => ("204", Response::builder().description("Done")),
        ResponseKind::Csv => {
            ("200", response("A row of headings, and the rows", "text/csv", text().into()))
        }
        ResponseKind::Log => {
            let log = response("The bytes that the job wrote", "text/plain", text().into());
            ("200", log.header("XCE-Offset", header("Where in the file they start")))
        }
        ResponseKind::Stream(data) => {
            let about = "Server-sent events; the schema is that of each one's data";
            ("200", response(about, "text/event-stream", schema(data)))
        }
    };
    (status, response.build())
}
