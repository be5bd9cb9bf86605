//! Tests the matcher that every live test relies on to fail.

#[path = "../src/lab/pattern.rs"]
mod pattern;

use pattern::{OTHERS, any_number_of, assert_fits, fits};
use serde_json::json;

#[test]
fn an_object_needs_each_field_of_the_pattern() {
    let finding = json!({"kind": "path_blocked", "message": "none was answered", "scope": null});
    assert_fits(&finding, json!({"message": "~was answered", "scope": null}));
    for wrong in [json!({"kind": "path"}), json!({"message": "~all"}), json!({"absent": null})] {
        assert!(!fits(&finding, &wrong), "{wrong}");
    }
}

#[test]
fn a_list_has_exactly_the_patterns_items_in_any_order() {
    let findings = json!([{"kind": "a"}, {"kind": "b"}]);
    assert_fits(&findings, json!([{"kind": "b"}, {"kind": "a"}]));
    for wrong in [json!([]), json!([{"kind": "a"}]), json!([{}, {}, {}])] {
        assert!(!fits(&findings, &wrong), "{wrong}");
    }
}

#[test]
fn one_item_does_not_serve_two_patterns() {
    assert!(!fits(&json!(["a", "b"]), &json!(["a", "a"])));
    assert!(!fits(&json!(["a", "b"]), &json!(["a", "a", OTHERS])));
}

#[test]
fn a_loose_pattern_does_not_take_the_item_that_a_strict_one_needs() {
    assert_fits(&json!([{"kind": "a"}, {"kind": "b"}]), json!([{}, {"kind": "a"}]));
}

#[test]
fn further_items_are_allowed_only_by_saying_so() {
    assert_fits(&json!(["a", "b"]), json!(["b", OTHERS]));
    assert_fits(&json!(["b"]), json!(["b", OTHERS]));
    assert!(!fits(&json!(["a"]), &json!(["b", OTHERS])));
}

#[test]
fn further_items_can_be_held_to_a_pattern() {
    let cause = json!({"kind": "a", "caused_by": null});
    let symptom = json!({"kind": "a", "caused_by": "1f"});
    let pattern = json!([{"kind": "a"}, any_number_of(json!({"caused_by": "~"}))]);
    assert_fits(&json!([symptom, cause, symptom]), pattern.clone());
    assert_fits(&json!([cause]), pattern.clone());
    assert!(!fits(&json!([cause, symptom, cause]), &pattern));
}

#[test]
#[should_panic = "expected []"]
fn a_false_extra_finding_fails() {
    assert_fits(&json!([{"kind": "path_blocked"}]), json!([]));
}
