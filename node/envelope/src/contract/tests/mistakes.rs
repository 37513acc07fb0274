//! Descriptions and site limits that must not start a bench.

use super::*;

#[derive(Deserialize)]
struct Mistakes {
    mistake: Vec<Mistake>,
}

#[derive(Deserialize)]
struct Mistake {
    says: String,
    #[serde(default)]
    hardware: bool,
    #[serde(default)]
    set: Object,
    remove: Option<String>,
    #[serde(default)]
    site: Value,
}

#[test]
fn each_mistake_is_refused_with_its_fix() {
    let Mistakes { mistake } = toml::from_str(include_str!("mistakes.toml")).unwrap();
    for mut case in mistake {
        case.set
            .extend(case.remove.map(|pointer| (pointer, Value::Null)));
        let edits = if case.hardware {
            hardware(case.set.into())
        } else {
            case.set.into()
        };
        let error = compile(&edits, &case.site)
            .err()
            .unwrap_or_else(|| panic!("accepted: {}", case.says));
        assert_eq!(error.code, Code::ManifestInvalid);
        assert!(
            error.message.contains(&case.says),
            "{error} does not say {}",
            case.says
        );
        let blames_the_site = error.details.get("source") == Some(&json!("overlay"));
        assert_eq!(blames_the_site, !case.site.is_null(), "{error}");
    }
}
