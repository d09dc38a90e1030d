//! Objects that are declared once, for both their JSON and its JSON Schema.

use std::marker::PhantomData;

use serde_json::{Map, json};

use super::{ToJson, Value};

/// Implements [`ToJson`] from a title, some bindings, other records to take in (`..record;`), and
/// the fields. The schema follows from the types of the very expressions that give the values.
#[macro_export]
macro_rules! record {
    (
        $title:literal for |$this:ident: $type:ty|
        $(let $binding:pat = $bound:expr;)*
        $(..$part:expr;)*
        $($name:literal: $value:expr),* $(,)?
    ) => {
        impl $crate::json::ToJson for $type {
            fn to_json(&self) -> $crate::json::Value {
                let $this = self;
                $(let $binding = $bound;)*
                let fields = [$(($name.to_owned(), $crate::json::ToJson::to_json(&$value))),*];
                let own = $crate::json::Value::Object(fields.into_iter().collect());
                let parts = [$($crate::json::ToJson::to_json(&$part),)* own];
                parts.into_iter().reduce($crate::json::merged).unwrap_or_default()
            }

            fn schema() -> $crate::json::Value {
                // The closure never runs. It is there for the type of its result.
                let types = None::<&Self>.map(|$this| {
                    $(let $binding = $bound;)*
                    $crate::json::schema::NO_TYPES $(.and(&$part))* $(.and(&$value))*
                });
                $crate::json::schema::of_record($title, types, &[$($name),*])
            }
        }
    };
}

/// A list of types, as nested pairs.
pub struct Types<List>(PhantomData<List>);

pub const NO_TYPES: Types<()> = Types(PhantomData);

impl<List> Types<List> {
    pub fn and<T: ?Sized>(self, _: &T) -> Types<(List, PhantomData<T>)> {
        Types(PhantomData)
    }
}

pub trait Schemas {
    fn schemas() -> Vec<Value>;
}

impl Schemas for () {
    fn schemas() -> Vec<Value> {
        Vec::new()
    }
}

impl<List: Schemas, T: ToJson + ?Sized> Schemas for (List, PhantomData<T>) {
    fn schemas() -> Vec<Value> {
        List::schemas().into_iter().chain([T::schema()]).collect()
    }
}

/// The types are those of the records that it takes in, and then of its own fields.
pub fn of_record<List: Schemas>(title: &str, _: Option<Types<List>>, names: &[&str]) -> Value {
    let mut parts = List::schemas();
    let own = parts.split_off(parts.len() - names.len());
    let own = names.iter().map(|&name| name.to_owned()).zip(own);
    object(title, parts.iter().flat_map(properties).chain(own).collect())
}

pub fn properties(schema: &Value) -> Map<String, Value> {
    schema["properties"].as_object().cloned().unwrap_or_default()
}

/// An object that always has these fields. Later releases may add more.
pub fn object(title: &str, properties: Map<String, Value>) -> Value {
    let required = Vec::from_iter(properties.keys());
    json!({ "title": title, "type": "object", "required": required, "properties": properties })
}

pub fn nullable(mut schema: Value) -> Value {
    match &schema["type"] {
        Value::String(kind) if schema["title"].is_null() => schema["type"] = json!([kind, "null"]),
        Value::String(_) => schema = json!({ "anyOf": [schema, { "type": "null" }] }),
        _ => {}
    }
    schema
}
