//! Diagnoses evidence that `--save` recorded on the test cluster, with real CoreDNS and a real kubelet.

use serde_json::Value;
use whydns_diagnose::redact::redact;

use super::saving::outline;
use crate::{render::answer::Layout, saved::Gathered};

/// The answer from one file, which must have the same causes once it is redacted.
fn answer(layout: Layout, name: &str) -> Value {
    let path = format!("{}/src/tests/incidents/{name}.json", env!("CARGO_MANIFEST_DIR"));
    let saved = Gathered::load(path.as_ref()).unwrap();
    let diagnosis = saved.diagnose();
    assert_eq!(outline(&redact(&saved, 25).unwrap().diagnose()), outline(&diagnosis), "{name}");
    super::json_of(layout, &diagnosis)
}

#[test]
fn each_recorded_fault_has_its_cause() {
    for (layout, name, cause) in [
        (Layout::Status, "forwarding_loop", Some("forwarding_loop")),
        (Layout::Status, "invalid_corefile", Some("invalid_corefile")),
        (Layout::Explain, "no_upstream", Some("no_upstream")),
        (Layout::Explain, "pod_outside_range", Some("pod_range")),
        (Layout::Explain, "blocked_in_range", None),
        (Layout::Explain, "unenforced_policy", None),
    ] {
        let answer = answer(layout, name);
        assert!(answer["findings"][0].is_object(), "{name}");
        assert_eq!(answer["findings"][0]["root_cause"].as_str(), cause, "{name}");
    }
}

#[test]
fn a_policy_that_queries_get_past_is_not_blamed() {
    let answer = answer(Layout::Explain, "unenforced_policy");
    assert_eq!(answer["policies"], serde_json::json!([]));
    assert_eq!(answer["findings"][0]["stage"], "network");
}

#[test]
fn each_recorded_lookup_is_explained() {
    for (name, field, words) in [
        ("cached_denial", "message", "has had its record only since"),
        ("alias_for_an_address", "message", "is taken for a host's name"),
        ("alias_past_its_zone", "next_step", "through its default upstream"),
        ("no_search_list", "message", "skip the search list"),
    ] {
        let answer = answer(Layout::Explain, name);
        let text = answer["lookups"][0][field].as_str().unwrap();
        assert!(text.contains(words), "{name}: {text}");
    }
}

#[test]
fn a_lookup_that_sent_no_query_is_not_called_healthy() {
    assert_eq!(answer(Layout::Explain, "no_query")["healthy"], Value::Null);
}
