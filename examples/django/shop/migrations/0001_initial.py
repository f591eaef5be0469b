from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True
    operations = [
        migrations.CreateModel(
            "Order",
            [
                ("id", models.BigAutoField(auto_created=True, primary_key=True, verbose_name="ID")),
                ("item", models.TextField()),
                ("cents", models.IntegerField(null=True)),
            ],
        )
    ]
