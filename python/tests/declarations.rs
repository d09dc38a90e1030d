//! The package's declarations of job options and of answers come from the Rust definitions.

use std::fmt::Write;
use std::path::Path;

use schemars::SchemaGenerator;
use schemars::generate::SchemaSettings;
use serde_json::{Map, Value};
use xce_model::account::AccountInfo;
use xce_model::cluster::{ClusterInfo, QueueInfo, Reservation, ResourceInfo};
use xce_model::event::Event;
use xce_model::gpu::GpuInfo;
use xce_model::host::HostInfo;
use xce_model::job::{JobDetail, JobInfo, OPTIONS};
use xce_model::json::{ToJson, WhyView};
use xce_model::metrics::LiveUsage;

const NOTICE: &str = "`make fixtures` writes this file.";

fn check(file: &str, text: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("xce").join(file);
    if std::env::var_os("XCE_BLESS").is_some() {
        std::fs::write(&path, text).unwrap();
    }
    assert!(
        std::fs::read_to_string(path).unwrap() == text,
        "{file} is outdated; run `make fixtures`"
    );
}

#[test]
fn the_declarations_of_options_are_current() {
    let mut text = format!(
        "\"\"\"The job options, as keyword arguments. {NOTICE}\"\"\"\n\nfrom typing import TypedDict\n\n\
         from ._values import Value, Values\n\n\nclass Options(TypedDict, total=False):\n"
    );
    for syntax in OPTIONS {
        let kind = match syntax.value_name {
            None => "bool",
            Some(_) if syntax.is_repeatable() => "Values",
            Some(_) => "Value",
        };
        let name = syntax.name.replace('-', "_");
        writeln!(text, "    {name}: {kind}\n    \"\"\"{}.\"\"\"", syntax.help).unwrap();
    }
    check("options.py", &text);
}

#[test]
fn the_declarations_of_records_are_current() {
    fn add<T: ToJson + 'static>(generator: &mut SchemaGenerator) {
        generator.subschema_for::<T::View<'static>>();
    }
    let mut generator = SchemaSettings::draft2020_12().for_serialize().into_generator();
    let answers = [
        add::<JobInfo>,
        add::<JobDetail>,
        add::<WhyView>,
        add::<LiveUsage>,
        add::<xceclient::Flow>,
        add::<Event>,
        add::<ClusterInfo>,
        add::<HostInfo>,
        add::<GpuInfo>,
        add::<QueueInfo>,
        add::<AccountInfo>,
        add::<ResourceInfo>,
        add::<Reservation>,
    ];
    for add in answers {
        add(&mut generator);
    }
    let mut text = format!(
        "\"\"\"The cluster's answers, with the fields of `xcectl --json`. {NOTICE}\"\"\"\n\n\
         from __future__ import annotations\n\nfrom datetime import datetime\n\
         from typing import Any, Literal, Optional, Union\n\nfrom ._record import Record\n"
    );
    for (name, schema) in generator.take_definitions(true) {
        let fields = fields_of(&schema);
        if fields.is_empty() {
            writeln!(text, "\n\n{name} = {}", type_of(&schema)).unwrap();
            continue;
        }
        writeln!(text, "\n\nclass {name}(Record):").unwrap();
        for (field, kind) in fields {
            writeln!(text, "    {field}: {}", kind.as_str().unwrap()).unwrap();
        }
    }
    check("records.py", &text);
}

/// An object's fields with their types. Those that only some of its variants have are optional.
fn fields_of(schema: &Value) -> Map<String, Value> {
    let mut fields = Map::new();
    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        let is_required =
            schema["required"].as_array().is_some_and(|it| it.contains(&name[..].into()));
        let kind = type_of(field);
        fields.insert(name.clone(), if is_required { kind } else { optional(kind) }.into());
    }
    for variant in ["anyOf", "allOf"].iter().filter_map(|key| schema[key].as_array()).flatten() {
        for (name, kind) in fields_of(variant) {
            let kind = present(kind.as_str().unwrap());
            let either = match fields.get(&name).and_then(Value::as_str) {
                Some(other) if other.contains(kind) => other.into(),
                Some(other) => format!("Union[{}, {kind}, None]", present(other)),
                None => optional(kind.into()),
            };
            fields.insert(name, either.into());
        }
    }
    fields
}

fn present(kind: &str) -> &str {
    kind.strip_prefix("Optional[").and_then(|inner| inner.strip_suffix(']')).unwrap_or(kind)
}

fn optional(kind: String) -> String {
    if kind.starts_with("Optional[") || kind == "Any" { kind } else { format!("Optional[{kind}]") }
}

fn type_of(schema: &Value) -> String {
    if let Some(path) = schema["$ref"].as_str() {
        return path.rsplit('/').next().unwrap().into();
    }
    if let Some(words) = schema["enum"].as_array() {
        return format!(
            "Literal[{}]",
            Vec::from_iter(words.iter().map(Value::to_string)).join(", ")
        );
    }
    match (schema["anyOf"].as_array().map(Vec::as_slice), &schema["type"]) {
        (Some([kind, null]), _) if null["type"] == "null" => optional(type_of(kind)),
        (_, Value::Array(kinds)) if kinds.len() == 2 && kinds[1] == "null" => {
            let mut present = schema.clone();
            present["type"] = kinds[0].clone();
            optional(type_of(&present))
        }
        (_, kind) => match kind.as_str() {
            Some("string") if schema["format"] == "date-time" => "datetime".into(),
            Some("string") => "str".into(),
            Some("integer") => "int".into(),
            Some("number") => "float".into(),
            Some("boolean") => "bool".into(),
            Some("array") => format!("list[{}]", type_of(&schema["items"])),
            Some("object") => format!("dict[str, {}]", type_of(&schema["additionalProperties"])),
            _ => "Any".into(),
        },
    }
}
