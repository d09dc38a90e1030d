//! Lists the fields and variants under a type, by letting it deserialize itself from made-up values
//! until every variant has been taken.
//!
//! serde-reflection does this too, but it takes `Result` for one type however it is instantiated,
//! and needs every nested enum listed by hand.

use std::collections::{BTreeMap, BTreeSet};

use serde::de::value::{Error, U32Deserializer};
use serde::de::{self, DeserializeOwned, DeserializeSeed, Visitor};
use xce_protocol::message::BodyVisitor;

use crate::Entry;

/// An empty roaring bitmap, which is the only kind of bytes that a type checks.
const BYTES: &[u8] = &[58, 48, 0, 0, 0, 0, 0, 0];
/// The passes in a row that must find nothing new. The rarest variant comes once in a few hundred.
const QUIET_PASSES: usize = 5000;

pub struct Tracer {
    entries: BTreeSet<Entry>,
    /// The number of variants that each enum has.
    enums: BTreeMap<&'static str, usize>,
    /// The type of the value that was last deserialized.
    last_kind: String,
    random: fastrand::Rng,
}

impl Default for Tracer {
    fn default() -> Self {
        let (entries, enums, last_kind) = Default::default();
        Self { entries, enums, last_kind, random: fastrand::Rng::with_seed(1) }
    }
}

impl BodyVisitor for Tracer {
    fn visit<T: DeserializeOwned>(&mut self) {
        self.trace::<T>();
    }
}

impl Tracer {
    pub fn trace<T: DeserializeOwned>(&mut self) {
        let mut quiet = 0;
        while quiet < QUIET_PASSES {
            let (entries, random) = (self.entries.len(), self.random.clone());
            T::deserialize(&mut *self).expect("the type takes any value");
            quiet = if self.entries.len() == entries { quiet + 1 } else { 0 };
            if quiet == QUIET_PASSES && self.unfinished_enum().is_some() {
                quiet = 0;
            }
            if self.random == random {
                // The type has no enum, so every pass is the same.
                return;
            }
        }
    }

    /// Lists the type that was last traced as a part of `owner`.
    pub fn add_last(&mut self, owner: &str, tag: u32, name: &str) {
        let kind = self.last_kind.clone();
        self.entries.insert(Entry { owner: owner.into(), tag, name: name.into(), kind });
    }

    /// Leaves out the traced types that the schema file at `path` holds already.
    pub fn skip_types_of(&mut self, path: &std::path::Path) {
        let schema = crate::parse(&std::fs::read_to_string(path).unwrap());
        let owners = BTreeSet::from_iter(schema.keys().map(|entry| entry.owner.as_str()));
        self.entries.retain(|entry| !owners.contains(entry.owner.as_str()));
        self.enums.retain(|name, _| !owners.contains(name));
    }

    pub(crate) fn into_entries(self) -> BTreeSet<Entry> {
        assert_eq!(self.unfinished_enum(), None, "a variant was missed");
        self.entries
    }

    fn unfinished_enum(&self) -> Option<&'static str> {
        let lacks_variants = |(name, count): &(&&str, &usize)| {
            let tags = self.entries.iter().filter(|it| it.owner == **name).map(|it| it.tag);
            BTreeSet::from_iter(tags).len() < **count
        };
        self.enums.iter().find(lacks_variants).map(|(name, _)| *name)
    }

    /// Gives the visitor `count` values, and returns their types too.
    fn parts<'de, V: Visitor<'de>>(&mut self, count: usize, visitor: V) -> Traced<V::Value> {
        let mut parts = Parts { tracer: self, count, kinds: Vec::new() };
        Ok((visitor.visit_seq(&mut parts)?, parts.kinds))
    }

    fn record<'de, V: Visitor<'de>>(
        &mut self,
        owner: &str,
        fields: &[&str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let (value, kinds) = self.parts(fields.len(), visitor)?;
        for ((tag, name), kind) in (1..).zip(fields).zip(kinds) {
            self.entries.insert(Entry { owner: owner.into(), tag, name: (*name).into(), kind });
        }
        Ok(value)
    }

    fn named<T>(&mut self, kind: impl Into<String>, value: T) -> Result<T, Error> {
        self.last_kind = kind.into();
        Ok(value)
    }
}

type Traced<T> = Result<(T, Vec<String>), Error>;

macro_rules! plain {
    ($($method:ident $kind:literal $visit:ident($($value:expr)?);)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            self.named($kind, visitor.$visit::<Error>($($value)?)?)
        }
    )*};
}

impl<'de> de::Deserializer<'de> for &mut Tracer {
    type Error = Error;

    plain! {
        deserialize_bool "bool" visit_bool(false);
        deserialize_u8 "u8" visit_u8(0);
        deserialize_u16 "u16" visit_u16(0);
        deserialize_u32 "u32" visit_u32(0);
        deserialize_u64 "u64" visit_u64(0);
        deserialize_u128 "u128" visit_u128(0);
        deserialize_i32 "i32" visit_i32(0);
        deserialize_i64 "i64" visit_i64(0);
        deserialize_f64 "f64" visit_f64(0.0);
        deserialize_str "String" visit_str("");
        deserialize_string "String" visit_str("");
        deserialize_bytes "Bytes" visit_bytes(BYTES);
        deserialize_byte_buf "Bytes" visit_bytes(BYTES);
        deserialize_unit "()" visit_unit();
    }

    serde::forward_to_deserialize_any!(i8 i16 f32 char unit_struct identifier ignored_any);

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
        Err(de::Error::custom("the tracer does not know this kind of value"))
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let value = visitor.visit_some(&mut *self)?;
        self.named(format!("Option<{}>", self.last_kind), value)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let (value, kinds) = self.parts(1, visitor)?;
        self.named(format!("Vec<{}>", kinds[0]), value)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let mut parts = Parts { tracer: self, count: 2, kinds: Vec::new() };
        let (value, kinds) = (visitor.visit_map(&mut parts)?, parts.kinds);
        self.named(format!("Map<{}>", kinds.join(", ")), value)
    }

    fn deserialize_tuple<V: Visitor<'de>>(
        self,
        count: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        let (value, kinds) = self.parts(count, visitor)?;
        match count > 2 && kinds.iter().all(|kind| *kind == kinds[0]) {
            true => self.named(format!("[{}; {count}]", kinds[0]), value),
            false => self.named(format!("({})", kinds.join(", ")), value),
        }
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &str,
        count: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.deserialize_tuple(count, visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let value = self.record(name, fields, visitor)?;
        self.named(name, value)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        owner: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.enums.insert(owner, variants.len());
        let tag = self.random.u32(..variants.len() as u32);
        let name = variants[tag as usize];
        let value = visitor.visit_enum(Variant { tracer: self, owner, name, tag })?;
        self.add_last(owner, tag, name);
        self.named(owner, value)
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

struct Parts<'a> {
    tracer: &'a mut Tracer,
    count: usize,
    kinds: Vec<String>,
}

impl<'de> de::SeqAccess<'de> for Parts<'_> {
    type Error = Error;

    fn next_element_seed<T: DeserializeSeed<'de>>(
        &mut self,
        seed: T,
    ) -> Result<Option<T::Value>, Error> {
        if self.kinds.len() == self.count {
            return Ok(None);
        }
        de::MapAccess::next_value_seed(self, seed).map(Some)
    }
}

impl<'de> de::MapAccess<'de> for Parts<'_> {
    type Error = Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, Error> {
        de::SeqAccess::next_element_seed(self, seed)
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, Error> {
        let value = seed.deserialize(&mut *self.tracer)?;
        self.kinds.push(std::mem::take(&mut self.tracer.last_kind));
        Ok(value)
    }
}

struct Variant<'a> {
    tracer: &'a mut Tracer,
    owner: &'static str,
    name: &'static str,
    tag: u32,
}

impl<'de> de::EnumAccess<'de> for Variant<'_> {
    type Error = Error;
    type Variant = Self;

    fn variant_seed<V: DeserializeSeed<'de>>(self, seed: V) -> Result<(V::Value, Self), Error> {
        Ok((seed.deserialize(U32Deserializer::<Error>::new(self.tag))?, self))
    }
}

impl<'de> de::VariantAccess<'de> for Variant<'_> {
    type Error = Error;

    fn unit_variant(self) -> Result<(), Error> {
        self.tracer.named("()", ())
    }

    fn newtype_variant_seed<T: DeserializeSeed<'de>>(self, seed: T) -> Result<T::Value, Error> {
        seed.deserialize(self.tracer)
    }

    fn tuple_variant<V: Visitor<'de>>(self, count: usize, visitor: V) -> Result<V::Value, Error> {
        de::Deserializer::deserialize_tuple(self.tracer, count, visitor)
    }

    fn struct_variant<V: Visitor<'de>>(
        self,
        fields: &[&str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let value =
            self.tracer.record(&format!("{}.{}", self.owner, self.name), fields, visitor)?;
        self.tracer.named("{}", value)
    }
}
