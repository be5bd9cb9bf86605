//! Replaces the names and addresses in evidence consistently, so that its diagnosis stays the same.
//!
//! It works on serde's data model, where an enum's variant differs from a string. Every string is taken
//! for a name unless its field is listed here, so a new field is safe until someone decides otherwise.
//! The keys of maps are kept, apart from those of labels: evidence must not have names as keys.

mod addresses;
mod names;

use serde::{Serialize, de::DeserializeOwned};
use serde_content::{Data, Value};

use self::names::Pseudonyms;

/// The fields that hold a word of whydns, of the kernel or of a cloud. Only addresses in them are replaced.
const WORDS: &str = "ignored id caused_by kind reason code cause outcome verdict state severity leg transport direction \
    property role libc qtype rcode type answered_from drop_reason kernel_name keyword resource options tunnel \
    uplink device dead_links strict_uplinks interface pod_interface allowances forwarding_off reverse_path_filter \
    possible_filters bridge_filter environment clock_ahead clock_bounds route rule overlay IpProtocol Protocol RuleAction";

/// The fields that hold a sentence of whydns's own, which may mention names.
const SENTENCES: &str = "message next_step error notes history_notes quirks";

/// The fields that hold text from elsewhere, which could mention anything.
const FOREIGN_TEXT: &str = "quote comment place uid process container_id";

/// The fields of Kubernetes objects whose keys and values are chosen by users.
const LABELS: &str = "labels matchLabels key values";

const REMOVED: &str = "(removed)";

/// What the strings in a field are.
#[derive(Clone, Copy, PartialEq)]
enum Class {
    Name,
    Word,
    Sentence,
    ForeignText,
    Label,
}

/// Where a value is in the evidence.
#[derive(Clone, Copy)]
struct Spot<'a> {
    field: &'a str,
    class: Class,
    /// Whether it is inside a Kubernetes object, where an enum's variant is a string too.
    is_in_an_object: bool,
}

impl<'a> Spot<'a> {
    /// The place of a field of the value that is here. What is inside a word or a label is one too.
    fn field<'b>(self, field: &'b str) -> Spot<'b> {
        let is_among = |list: &str| list.split_whitespace().any(|it| it == field);
        let class = match self.class {
            Class::Word if self.field == "environment" => Class::Word,
            Class::Label => Class::Label,
            _ if self.is_in_an_object && is_among(LABELS) => Class::Label,
            _ if self.is_in_an_object && field == "message" => Class::ForeignText,
            _ if is_among(WORDS) && (!self.is_in_an_object || field == "resource") => Class::Word,
            _ if is_among(SENTENCES) => Class::Sentence,
            _ if is_among(FOREIGN_TEXT) => Class::ForeignText,
            _ => Class::Name,
        };
        Spot {
            field,
            class,
            is_in_an_object: self.is_in_an_object || matches!(field, "objects" | "missing_agents"),
        }
    }
}

/// The same evidence with other names and addresses. `seed` must be secret, and need not be kept.
pub fn redact<T: Serialize + DeserializeOwned>(evidence: &T, seed: u64) -> Result<T, String> {
    let mut value = serde_content::Serializer::new()
        .human_readable()
        .serialize(evidence)
        .map_err(|error| error.to_string())?;
    let top = Spot { field: "", class: Class::Name, is_in_an_object: false };
    let mut names = Pseudonyms::new(seed);
    // Sentences come last, so that every name which they could mention is known by then.
    for is_last_pass in [false, true] {
        visit(&mut value, top, &mut |text, place| match place.class {
            Class::Sentence if is_last_pass => Some(names.in_sentence(text)),
            _ if is_last_pass => None,
            Class::Sentence => None,
            Class::Word => Some(names.addresses_in(text)),
            Class::ForeignText => Some(REMOVED.into()),
            // Kubernetes's names are in lower case, and its enums' variants are not.
            Class::Name
                if place.is_in_an_object
                    && text.starts_with(char::is_uppercase)
                    && text.chars().all(char::is_alphabetic) =>
            {
                None
            }
            Class::Name | Class::Label => Some(names.in_name(text, place.field)),
        });
    }
    serde_json::to_value(&value).and_then(serde_json::from_value).map_err(|error| error.to_string())
}

/// Lets `replace` change each string within `value`.
fn visit(
    value: &mut Value<'_>,
    place: Spot<'_>,
    replace: &mut impl FnMut(&str, Spot<'_>) -> Option<String>,
) {
    match value {
        Value::String(text) => {
            if let Some(new) = replace(text, place) {
                *text = new.into();
            }
        }
        Value::Seq(items) | Value::Tuple(items) => {
            items.iter_mut().for_each(|item| visit(item, place, replace))
        }
        Value::Option(Some(item)) => visit(item, place, replace),
        Value::Map(entries) => {
            for (key, item) in entries {
                if place.class == Class::Label {
                    visit(key, place, replace);
                }
                let field = if let Value::String(field) = key { &**field } else { "" };
                visit(item, place.field(field), replace);
            }
        }
        Value::Struct(it) => visit_data(&mut it.data, place, replace),
        // `Ok` and `Err` say nothing about what they hold.
        Value::Enum(it) if it.name == "Result" => visit_data(&mut it.data, place, replace),
        Value::Enum(it) => visit_data(&mut it.data, place.field(&it.variant), replace),
        _ => {}
    }
}

fn visit_data(
    data: &mut Data<'_>,
    place: Spot<'_>,
    replace: &mut impl FnMut(&str, Spot<'_>) -> Option<String>,
) {
    match data {
        Data::Unit => {}
        Data::NewType { value } => visit(value, place, replace),
        Data::Tuple { values } => values.iter_mut().for_each(|value| visit(value, place, replace)),
        Data::Struct { fields } => {
            fields.iter_mut().for_each(|(field, value)| visit(value, place.field(field), replace))
        }
    }
}
