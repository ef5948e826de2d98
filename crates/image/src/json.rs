//! An image's JSON, read as the engines read it: keys match in any case, null counts for nothing,
//! and only what is asked for has to make sense.

use std::fmt;

use host::{Context, Result};
use serde::Deserialize;
use serde::de::{DeserializeOwned, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

#[derive(Default)]
pub struct Object(Vec<(String, Box<RawValue>)>);

pub fn parse<T: DeserializeOwned>(text: &[u8]) -> Result<T> {
    let text = String::from_utf8_lossy(text);
    let parsed = serde_json::from_str(text.trim_start_matches('\u{feff}'));
    parsed.context("it is not the JSON that an image has there")
}

impl Object {
    /// The last value of `key`, or else an empty one.
    pub fn get<T: DeserializeOwned + Default>(&self, key: &str) -> Result<T> {
        let mut values = self.0.iter().filter(|(_, value)| value.get() != "null");
        let found = values.rfind(|(name, _)| name.eq_ignore_ascii_case(key));
        let parsed = found.map(|(_, value)| serde_json::from_str(value.get())).transpose();
        Ok(parsed.with_context(|| format!("its {key:?} is malformed"))?.unwrap_or_default())
    }

    pub fn text(&self, key: &str) -> Result<String> {
        self.get(key)
    }

    /// A list of strings. Old builders wrote a lone one without the list.
    pub fn words(&self, key: &str) -> Result<Vec<String>> {
        match self.text(key) {
            Ok(word) => Ok(Vec::from_iter((!word.is_empty()).then_some(word))),
            Err(_) => self.get(key),
        }
    }
}

impl<'de> Deserialize<'de> for Object {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Object {
    type Value = Self;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(pair) = map.next_entry()? {
            self.0.push(pair);
        }
        Ok(self)
    }
}
