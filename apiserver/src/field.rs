//! The inputs of a route. One declaration both checks a request and describes it in OpenAPI.

use serde_json::Value;
use xce_model::json::whole;

#[derive(Clone, Copy, PartialEq)]
pub enum Location {
    Path,
    Query,
    Header,
    Body,
}

#[derive(Clone)]
pub enum FieldType {
    Text,
    Flag,
    Whole {
        least: u64,
        most: u64,
    },
    /// A job's id, such as `12` or `12_3`.
    Job,
    OneOf(Vec<&'static str>),
    /// A list. In a query its items are repeated, or have commas between them.
    List(Box<FieldType>),
    /// A job option's value: text or a number.
    Setting,
    /// A job option's value, a list of such values, or an object of them.
    Settings,
    /// An object with these fields, which [`crate::checked_request::Call::parts`] checks.
    Object(Vec<Field>),
}

#[derive(Clone)]
pub struct Field {
    pub location: Location,
    pub name: String,
    pub kind: FieldType,
    pub help: &'static str,
    pub is_required: bool,
    pub example: Option<Value>,
}

impl Location {
    pub fn field(self, name: &str, kind: FieldType, help: &'static str) -> Field {
        Field {
            location: self,
            name: name.into(),
            kind,
            help,
            is_required: self == Self::Path,
            example: None,
        }
    }
}

impl Field {
    pub fn with_example(self, example: Value) -> Self {
        Self { example: Some(example), ..self }
    }

    pub fn required(self) -> Self {
        Self { is_required: true, ..self }
    }
}

impl FieldType {
    pub const U32: Self = Self::Whole { least: 0, most: u32::MAX as u64 };
    /// The whole numbers that JavaScript holds exactly.
    pub const U53: Self = Self::Whole { least: 0, most: (1 << 53) - 1 };

    pub fn list(self) -> Self {
        Self::List(Box::new(self))
    }

    /// Converts the text of a path, a query or a header into a value, which has yet to be checked.
    pub fn read(&self, text: &str) -> Value {
        match self {
            Self::Flag => text.parse().map_or_else(|_| text.into(), Value::Bool),
            Self::Whole { .. } => text.parse::<u64>().map_or_else(|_| text.into(), Value::from),
            Self::List(item) => text.split(',').map(|part| item.read(part)).collect(),
            _ => text.into(),
        }
    }

    /// Checks a value. The error says what the value should have been.
    pub fn check(&self, value: &Value) -> Result<(), String> {
        let expect =
            |holds: bool, what: &str| if holds { Ok(()) } else { Err(format!("must be {what}")) };
        match (self, value) {
            (Self::Text, _) => expect(value.is_string(), "a string"),
            (Self::Flag, _) => expect(value.is_boolean(), "true or false"),
            (Self::Whole { least, most }, _) => expect(
                whole(value).is_some_and(|number| (*least..=*most).contains(&number)),
                &format!("a whole number from {least} to {most}"),
            ),
            (Self::Job, _) => expect(
                whole(value).is_some() || value.as_str().is_some_and(is_job),
                "a job's id, such as 12, or 12_3 for an array's element",
            ),
            (Self::OneOf(words), _) => expect(
                value.as_str().is_some_and(|word| words.contains(&word)),
                &format!("one of {}", words.join(", ")),
            ),
            (Self::List(item), Value::Array(items)) => items
                .iter()
                .try_for_each(|it| item.check(it))
                .map_err(|why| format!("each item {why}")),
            (Self::Object(_), _) => expect(value.is_object(), "an object"),
            (Self::List(_), _) => expect(false, "a list"),
            (Self::Settings, Value::Array(_)) => Self::Setting.list().check(value),
            (Self::Settings, Value::Object(pairs)) => {
                pairs.values().try_for_each(|it| Self::Setting.check(it))
            }
            (Self::Setting | Self::Settings, _) => {
                expect(value.is_string() || value.is_number(), "a string or a number")
            }
        }
    }
}

fn is_job(text: &str) -> bool {
    let (job, index) = text.split_once('_').unwrap_or((text, "0"));
    let has_digits = |part: &str, most| {
        (1..=most).contains(&part.len()) && part.bytes().all(|it| it.is_ascii_digit())
    };
    has_digits(job, 19) && has_digits(index, 10)
}
