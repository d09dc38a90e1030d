//! One request to `/v1`, once its token and its inputs have been checked.

use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{FromRequestParts, RawPathParams, Request};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, Uri, header};
use axum::response::Response;
use serde_json::{Map, Value};
use xce_model::JobRef;
use xce_model::identity::Claims;
use xce_model::json::{ToJson, plain, whole};
use xce_model::text::suggestion;
use xceclient::Client;

use crate::auth::{authenticate, bearer, refuse_other_sites};
use crate::field::{Field, Location};
use crate::problem::Problem;
use crate::response::json;
use crate::server::Server;

/// The limit on a body, which leaves room for the largest script with its escapes.
pub const BODY_BYTES: usize = 8 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(60);

pub type ApiResult = Result<Response, Problem>;

pub struct Call {
    pub server: &'static Server,
    /// A client with the rights of the request's token.
    pub client: Client,
    pub claims: Claims,
    pub uri: Uri,
    /// The inputs from the path, the query, the headers and the body, by name.
    pub inputs: Map<String, Value>,
}

impl Call {
    pub async fn parse_request(
        server: &'static Server,
        fields: &[Field],
        request: Request,
    ) -> Result<Self, Problem> {
        let (mut head, body) = request.into_parts();
        refuse_other_sites(&head)?;
        let client = server.client().acting_for(bearer(&head.headers)?);
        let claims = authenticate(&client).await?;
        let mut inputs = read_head(&mut head, fields).await?;
        if head.method != Method::GET {
            inputs.extend(known_inputs(fields, read_body(&head.headers, body).await?)?);
        }
        check(fields, &inputs)?;
        Ok(Self { server, client, claims, uri: head.uri, inputs })
    }

    /// Takes a list of objects with these fields out of the inputs, and reads each as if it were a
    /// request's whole body.
    pub fn parts<T>(
        &mut self,
        name: &str,
        fields: &[Field],
        read: impl Fn(&Self) -> Result<T, Problem>,
    ) -> Result<Vec<T>, Problem> {
        let Some(Value::Array(items)) = self.inputs.remove(name) else { return Ok(Vec::new()) };
        let own = std::mem::take(&mut self.inputs);
        let mut parts = Vec::new();
        for (position, item) in items.into_iter().enumerate() {
            let Value::Object(object) = item else { continue };
            let part = known_inputs(fields, object).and_then(|inputs| {
                check(fields, &inputs)?;
                self.inputs = inputs;
                read(self)
            });
            parts.push(part.map_err(|problem| problem.inside(&format!("{name}[{position}]")))?);
        }
        self.inputs = own;
        Ok(parts)
    }

    pub fn text(&self, name: &str) -> Option<String> {
        self.inputs.get(name)?.as_str().map(Into::into)
    }

    pub fn flag(&self, name: &str) -> Option<bool> {
        self.inputs.get(name)?.as_bool()
    }

    pub fn is(&self, name: &str) -> bool {
        self.flag(name) == Some(true)
    }

    /// A whole number. `T` must be wide enough for the field's range.
    pub fn number<T: TryFrom<u64>>(&self, name: &str) -> Option<T> {
        whole(self.inputs.get(name)?)?.try_into().ok()
    }

    pub fn parsed<T: FromStr<Err: Display>>(&self, name: &str) -> Result<Option<T>, Problem> {
        self.inputs.get(name).map(|value| parse(name, value)).transpose()
    }

    pub fn list<T: FromStr<Err: Display>>(&self, name: &str) -> Result<Vec<T>, Problem> {
        let items = self.inputs.get(name).and_then(Value::as_array).into_iter().flatten();
        items.map(|item| parse(name, item)).collect()
    }

    /// The job that the path names.
    pub fn job(&self) -> Result<JobRef, Problem> {
        self.parsed("id")?.ok_or_else(|| Problem::malformed("id", "is missing"))
    }

    /// A page of a listing, with a link to the next if there is one.
    pub fn page(&self, rows: &impl ToJson, after: Option<impl ToString>) -> Response {
        let mut response = json(rows);
        if let Some(after) = after {
            let others = query_of(&self.uri).filter(|(name, _)| name != "after");
            let mut query = form_urlencoded::Serializer::new(String::new());
            let query =
                query.extend_pairs(others).append_pair("after", &after.to_string()).finish();
            let link =
                HeaderValue::try_from(format!("<{}?{query}>; rel=\"next\"", self.uri.path()));
            response.headers_mut().extend(link.map(|link| (header::LINK, link)));
        }
        response
    }
}

/// A body's inputs by their fields' names. A null counts as left out.
fn known_inputs(fields: &[Field], body: Map<String, Value>) -> Result<Map<String, Value>, Problem> {
    let mut inputs = Map::new();
    for (name, value) in body {
        let field = find(fields, Location::Body, &name)?;
        if !value.is_null() {
            inputs.insert(field.name.clone(), value);
        }
    }
    Ok(inputs)
}

fn check(fields: &[Field], inputs: &Map<String, Value>) -> Result<(), Problem> {
    for Field { name, kind, is_required, .. } in fields {
        match inputs.get(name) {
            Some(value) => kind.check(value).map_err(|why| Problem::malformed(name, why))?,
            None if *is_required => return Err(Problem::malformed(name, "is missing")),
            None => {}
        }
    }
    Ok(())
}

fn parse<T: FromStr<Err: Display>>(name: &str, value: &Value) -> Result<T, Problem> {
    plain(value).parse().map_err(|why| Problem::unusable(name, why))
}

fn query_of(uri: &Uri) -> form_urlencoded::Parse<'_> {
    form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes())
}

/// Finds a field by its name, which may be spelt with dashes as on the command line.
fn find<'a>(fields: &'a [Field], location: Location, name: &str) -> Result<&'a Field, Problem> {
    let (known, plain) =
        (|| fields.iter().filter(move |it| it.location == location), name.replace('-', "_"));
    known().find(|field| field.name == plain).ok_or_else(|| {
        let near = suggestion(name, known().map(|field| field.name.as_str()));
        Problem::malformed(name, format!("is not known here{near}"))
    })
}

async fn read_head(head: &mut Parts, fields: &[Field]) -> Result<Map<String, Value>, Problem> {
    let mut inputs = Map::new();
    for field in fields {
        let not_text = || Problem::malformed(&field.name, "is not UTF-8");
        let text = match field.location {
            Location::Path => {
                let all =
                    RawPathParams::from_request_parts(head, &()).await.map_err(|_| not_text())?;
                all.iter().find(|(name, _)| *name == field.name).map(|(_, text)| text.to_owned())
            }
            Location::Header => {
                let value = head.headers.get(&field.name);
                value.map(|it| String::from_utf8_lossy(it.as_bytes()).into_owned())
            }
            Location::Query | Location::Body => None,
        };
        if let Some(text) = text {
            inputs.insert(field.name.clone(), field.kind.read(&text));
        }
    }
    for (name, text) in query_of(&head.uri) {
        let field = find(fields, Location::Query, &name)?;
        match (inputs.get_mut(&field.name), field.kind.read(&text)) {
            (None, value) => {
                inputs.insert(field.name.clone(), value);
            }
            (Some(Value::Array(items)), Value::Array(more)) => items.extend(more),
            _ => return Err(Problem::malformed(&name, "is given twice")),
        }
    }
    Ok(inputs)
}

async fn read_body(headers: &HeaderMap, body: Body) -> Result<Map<String, Value>, Problem> {
    let too_large = || {
        let limit = format!("is larger than the limit of {} MiB", BODY_BYTES >> 20);
        Problem::new(StatusCode::PAYLOAD_TOO_LARGE, limit).about("body")
    };
    if axum::body::HttpBody::size_hint(&body).lower() > BODY_BYTES as u64 {
        return Err(too_large());
    }
    let read = tokio::time::timeout(BODY_TIMEOUT, axum::body::to_bytes(body, BODY_BYTES)).await;
    let too_slow =
        |_| Problem::new(StatusCode::REQUEST_TIMEOUT, "did not arrive in time").about("body");
    let bytes = read.map_err(too_slow)?.map_err(|_| too_large())?;
    if bytes.is_empty() {
        return Ok(Map::new());
    }
    let kind = headers.get(header::CONTENT_TYPE).and_then(|it| it.to_str().ok()?.split(';').next());
    if !kind.is_some_and(|kind| kind.trim().eq_ignore_ascii_case("application/json")) {
        let problem = Problem::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "must be application/json");
        return Err(problem.about("Content-Type"));
    }
    let text = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes);
    serde_json::from_slice(text)
        .map_err(|why| Problem::malformed("body", format!("is not a JSON object: {why}")))
}
