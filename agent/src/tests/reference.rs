//! Makes `docs/reference/` from the code, and checks that it is current. `INSTA_UPDATE=always` rewrites it.

use std::{
    collections::{BTreeMap, VecDeque},
    fmt::Write,
    fs,
    path::Path,
};

use quote::ToTokens;
use syn::{
    Attribute, Expr, ExprCall, Item, ItemStruct, LitStr,
    visit::{self, Visit},
};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

#[test]
fn the_reference_is_current() {
    let sources = sources();
    for (name, title, text) in [
        ("flags", "Commands and flags", flags()),
        ("json", "JSON fields", json_fields(&sources)),
        ("metrics", "Metrics", metrics(&sources["agent/src/daemon/metrics.rs"])),
        ("limits", "Limits and thresholds", limits(&sources)),
    ] {
        let path = format!("{ROOT}/docs/reference/{name}.md");
        let page = format!(
            "# {title}\n\nThis page is made from the code by `INSTA_UPDATE=always cargo test the_reference`.\n{text}"
        );
        if std::env::var("INSTA_UPDATE").is_ok_and(|it| it == "always") {
            fs::write(&path, &page).unwrap();
        }
        assert!(
            fs::read_to_string(&path).unwrap() == page,
            "{name}.md is out of date: its first lines say how to make it"
        );
    }
}

/// The items of each of the product's files, by its path.
fn sources() -> BTreeMap<String, Vec<Item>> {
    let folders = ["agent/src", "agent/core/src", "agent/diagnose/src", "common/src"];
    let files =
        folders.into_iter().flat_map(|folder| walkdir::WalkDir::new(Path::new(ROOT).join(folder)));
    let paths =
        files.map(|it| it.unwrap().path().strip_prefix(ROOT).unwrap().display().to_string());
    let is_of_the_product = |path: &String| {
        path.ends_with(".rs") && !["test", "fuzz", "simulation"].iter().any(|it| path.contains(it))
    };
    let parse = |path: &str| {
        syn::parse_file(&fs::read_to_string(Path::new(ROOT).join(path)).unwrap()).unwrap().items
    };
    paths.filter(is_of_the_product).map(|path| (path.clone(), parse(&path))).collect()
}

/// The string literals in a piece of code.
#[derive(Default)]
struct Strings(Vec<String>);

impl Visit<'_> for Strings {
    fn visit_lit_str(&mut self, literal: &LitStr) {
        self.0.push(literal.value());
    }
}

fn strings_in(expression: &Expr) -> Vec<String> {
    let mut strings = Strings::default();
    strings.visit_expr(expression);
    strings.0
}

/// A doc comment as one cell of a table.
fn comment(attributes: &[Attribute]) -> String {
    let lines = attributes
        .iter()
        .filter_map(|it| it.meta.require_name_value().ok())
        .flat_map(|it| strings_in(&it.value));
    String::from_iter(lines).trim().replace("[`", "`").replace("`]", "`").replace('|', r"\|")
}

fn code(tokens: impl ToTokens) -> String {
    let words = tokens.to_token_stream().to_string();
    words.split(" as ").map(|part| part.replace(' ', "")).collect::<Vec<_>>().join(" as ")
}

fn flags() -> String {
    let mut program = crate::cli::program("whydns");
    program.build();
    let mut text = String::new();
    for command in
        program.get_subcommands().filter(|it| !it.is_hide_set() && it.get_name() != "help")
    {
        writeln!(
            text,
            "\n## {}\n\n{}.\n\n| Flag | Meaning |\n|---|---|",
            command.get_name(),
            command.get_about().unwrap()
        )
        .unwrap();
        for flag in command.get_arguments().filter(|it| !it.is_hide_set() && it.get_id() != "help")
        {
            let short = flag.get_short().map(|it| format!("-{it}, ")).unwrap_or_default();
            let mut meaning = flag.get_help().map(ToString::to_string).unwrap_or_default();
            meaning.extend(
                flag.get_default_values()
                    .iter()
                    .filter(|it| *it != "false")
                    .map(|it| format!(" [default: {}]", it.display())),
            );
            meaning.extend(flag.get_env().map(|it| format!(" [env: {}]", it.display())));
            writeln!(text, "| `{short}{flag}` | {} |", meaning.replace('|', r"\|")).unwrap();
        }
    }
    text
}

/// Describes what the commands and a trace print, and then each type that those have in them.
fn json_fields(sources: &BTreeMap<String, Vec<Item>>) -> String {
    let is_printed = |path: &str| {
        path.contains("/model/") || !(path.contains("/diagnose/") || path.contains("/daemon/"))
    };
    let mut structs = BTreeMap::<_, &ItemStruct>::new();
    for (_, items) in sources.iter().filter(|(path, _)| is_printed(path)) {
        for item in items {
            if let Item::Struct(it) = item
                && it.attrs.iter().any(|it| code(it).contains("Serialize"))
            {
                structs.entry(it.ident.to_string()).or_insert(it);
            }
        }
    }
    let roots = "DiagnoseJson StatusJson ExplainJson ResolveJson CheckJson NamesSummary Risk Finding Ready Query LateReply LookupRecord Gap Summary";
    let mut waiting = VecDeque::from_iter(roots.split(' ').map(String::from));
    assert!(waiting.iter().all(|it| structs.contains_key(it)));
    let mut text = "\nA type that ends in `Json` is what that command prints. `paths` and `probe` print `StatusJson`, `names` prints \
        `NamesSummary`, and `audit` has a list of `Risk`. Each line of a trace has a `type`, and is one of those from `Finding` to \
        `Summary`. Later versions may add fields and words.\n".to_owned();
    while let Some(name) = waiting.pop_front() {
        let Some(item) =
            structs.remove(&name).filter(|it| it.fields.iter().all(|field| field.ident.is_some()))
        else {
            continue;
        };
        writeln!(text, "\n## {name}\n\n| Field | Type | Meaning |\n|---|---|---|").unwrap();
        for field in &item.fields {
            let serde = String::from_iter(
                field.attrs.iter().filter(|it| it.path().is_ident("serde")).map(code),
            );
            if serde.contains("skip)") || serde.contains("skip_serializing)") {
                continue;
            }
            let renamed = serde
                .split("rename=\"")
                .nth(1)
                .and_then(|it| it.split('"').next())
                .map(String::from);
            let own = renamed.unwrap_or(code(&field.ident).replace("r#", ""));
            let shown =
                if serde.contains("flatten") { "(all of)".into() } else { format!("`{own}`") };
            let kind = field
                .ty
                .to_token_stream()
                .to_string()
                .replace("< 'a >", "")
                .replace("& 'a", "")
                .replace("'static ,", "")
                .replace("& 'static", "")
                .replace(' ', "");
            waiting.extend(kind.split(|it: char| !it.is_alphanumeric()).map(String::from));
            writeln!(text, "| {shown} | `{kind}` | {} |", comment(&field.attrs)).unwrap();
        }
    }
    text
}

fn metrics(items: &[Item]) -> String {
    struct Families<'a>(&'a [Item], String);

    impl Visit<'_> for Families<'_> {
        fn visit_expr_call(&mut self, call: &ExprCall) {
            visit::visit_expr_call(self, call);
            let kind = match &*code(&call.func) {
                "histograms" => "histogram",
                "family" if code(&call.args[1]).contains("Counter") => "counter",
                "family" => "gauge",
                _ => return,
            };
            let constant = self.0.iter().find_map(|item| match item {
                Item::Const(it) if it.ident == code(&call.args[2]) => Some(&*it.expr),
                _ => None,
            });
            let [name, help] = &strings_in(&call.args[1])[..] else { panic!("{}", code(call)) };
            let labels = strings_in(constant.unwrap_or(&call.args[2])).join("`, `");
            let suffix = if kind == "counter" { "_total" } else { "" };
            writeln!(self.1, "| `whydns_{name}{suffix}` | {kind} | `{labels}` | {help} |").unwrap();
        }
    }

    let mut families =
        Families(items, "\n| Name | Type | Labels | Meaning |\n|---|---|---|---|\n".into());
    items.iter().for_each(|item| families.visit_item(item));
    families.1
}

/// Each number or time that has a comment. Protocols' own numbers are left out.
fn limits(sources: &BTreeMap<String, Vec<Item>>) -> String {
    let mut text = String::new();
    for (path, items) in sources {
        let is_of_a_protocol = ["/wire/", "/firewall/", "netlink", "/node/", "/page/charts"]
            .iter()
            .any(|it| path.contains(it));
        let mut rows = String::new();
        for item in items {
            let Item::Const(constant) = item else { continue };
            let (kind, meaning) = (code(&constant.ty), comment(&constant.attrs));
            let is_a_number = ["usize", "u32", "u64", "i64", "f64", "Duration", "SignedDuration"]
                .contains(&&*kind);
            let is_a_limit = !is_of_a_protocol || constant.ident.to_string().starts_with("MAX");
            if is_a_number && is_a_limit && !meaning.is_empty() {
                let value = code(&constant.expr);
                let time = value
                    .split_once("::from_")
                    .and_then(|(_, call)| call.trim_end_matches(')').split_once('('));
                let value = time.map_or(value.clone(), |(unit, number)| format!("{number} {unit}"));
                writeln!(rows, "| `{}` | `{value}` | {meaning} |", constant.ident).unwrap();
            }
        }
        if !rows.is_empty() {
            writeln!(
                text,
                "\n## {path}\n\n| Name | Value | Meaning |\n|---|---|---|\n{}",
                rows.trim_end()
            )
            .unwrap();
        }
    }
    text
}
