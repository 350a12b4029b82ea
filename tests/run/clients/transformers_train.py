import task
import transformers

arguments = transformers.TrainingArguments(
    task.FOLDER, use_cpu=True, num_train_epochs=1, learning_rate=0.01, save_steps=4, disable_tqdm=True
)
model = task.Net()
transformers.Trainer(model, arguments, train_dataset=task.rows()).train()
task.save(model.state_dict())
